"""A value has one home: an edit to a default in the four files reaches a run."""

import inspect
import json

import pytest
import torch

import dist
import kernels
import llmpy
import train_gpt2
from llmpy import flags
from llmpy.architectures import STOCK_DEFAULTS, edited_defaults
from tests.editing import checkout, edit, edit_file
from tests.helpers import metrics, python, refusal, train


def test_the_record_of_the_shipped_defaults_is_current():
    owners = train_gpt2.new_model, train_gpt2.train_step, train_gpt2.Model, train_gpt2.Schedule, dist.Ranks
    parameters = [p for owner in owners for p in inspect.signature(owner).parameters.values()]
    assert {p.name for p in parameters if p.default is not p.empty} & set(flags.DEFAULTS) == set(STOCK_DEFAULTS)
    assert edited_defaults() == {}


@pytest.mark.parametrize(
    "old, new, flag, options",
    [
        ("field(default=8,", "field(default=3,", "--muon_lr_factor 3", "--optimizer muon"),
        ("= 0, 1, 0.95", "= 0, 1, 0.5", "--beta2 0.5", ""),
        ("beta2: float = BETA2\n", "beta2: float = 0.5\n", "--beta2 0.5", ""),
        ("grad_clip: float = GRAD_CLIP,", "grad_clip: float = 0.01,", "--grad_clip 0.01", ""),
        ("weight_decay: float = WEIGHT_DECAY,", "weight_decay: float = 9,", "--weight_decay 9", ""),
        ("warmup_iters: int = 0", "warmup_iters: int = 3", "--warmup_iters 3", ""),
        ("    lr: float,\n    weight", "    lr: float = 0.01,\n    weight", "--learning_rate 0.01", ""),
        ("    seed: int = 0,", "    seed: int = 7,", "--seed 7", ""),
    ],
)
def test_an_edited_default_acts_like_its_flag_and_gives_way_to_it(old, new, flag, options, tokens, tmp_path):
    options = f"{tokens} --num_iterations 5 {options}"
    stock, expected = train(options, tmp_path / "stock"), train(f"{options} {flag}", tmp_path / "flag")
    edit_file(checkout(tmp_path) / "train_gpt2.py", old, new)
    name = flag.split()[0][2:]
    assert f" {name}=" in python(f"train_gpt2.py {options} --output_dir edited", tmp_path).split("\nchosen")[1]
    assert metrics(tmp_path / "edited") == pytest.approx(expected, abs=2e-6)
    assert stock != pytest.approx(expected, abs=2e-5)
    stock_value = json.loads((tmp_path / "stock/run_settings.json").read_text())["settings"][name]
    python(f"train_gpt2.py {options} --{name} {stock_value} --output_dir given", tmp_path)
    assert metrics(tmp_path / "given") == pytest.approx(stock, abs=2e-6)


def test_two_different_edits_to_one_default_are_refused(tokens, monkeypatch, capsys):
    edit(monkeypatch, train_gpt2, "train_step", "= BETA2", "= 0.5")
    monkeypatch.setattr(train_gpt2.Schedule, "beta2", 0.6)
    assert "gives beta2 two defaults, 0.5 and 0.6" in refusal(tokens, capsys)


def test_a_bad_edited_default_is_not_blamed_on_the_user_s_flags(tokens, monkeypatch, capsys):
    edit(monkeypatch, train_gpt2, "train_step", "= BETA2", "= 2")
    assert "a default that was edited in train_gpt2.py" in refusal(tokens, capsys)


def test_a_resume_says_that_it_keeps_its_own_value(tokens, tmp_path, monkeypatch, capsys):
    train(f"{tokens} --num_iterations 1", tmp_path / "run")
    monkeypatch.setattr(train_gpt2.Schedule, "beta2", 0.6)
    train("--resume 1 --device cpu --num_iterations 2", tmp_path / "run")
    assert "the default of beta2 is now 0.6, but this run keeps 0.95" in capsys.readouterr().out


def test_a_program_s_wrappers_are_not_edits(monkeypatch):
    new_model, train_step, made = train_gpt2.new_model, train_gpt2.train_step, []

    def zeroing(*args, **keywords):
        made.append(model := new_model(*args, **keywords))
        model.store.fetch(1, "forward").w.fcw.zero_()
        return model

    monkeypatch.setattr(train_gpt2, "new_model", zeroing)
    monkeypatch.setattr(train_gpt2, "train_step", lambda *args, beta2=0.999: train_step(*args))
    model = llmpy.load(n_layer=2, device="cpu")
    assert len(made) == 1 and not llmpy.weight(model, "fcw", 1).any() and model.settings.beta2 == 0.95


def test_an_edit_to_new_model_that_needs_values_still_runs(monkeypatch, capsys):
    edit(monkeypatch, train_gpt2, "new_model", "    return Model(", "    print('t', t.item())\n    return Model(")
    llmpy.load(n_layer=1, device="cpu")
    out, err = capsys.readouterr()
    assert out == "t 0.0\n" and "ignores its default kernels" in err


def test_a_value_that_new_model_forces_is_used_with_a_warning(monkeypatch, capsys):
    edit(monkeypatch, train_gpt2, "new_model", "t, loss_chunk, recompute)", "t, 7, recompute, muon_lr_factor=3)")
    model, err = llmpy.load(n_layer=1, device="cpu"), capsys.readouterr().err
    assert (model.loss_chunk, model.muon_lr_factor) == (7, 3)
    assert "sets loss_chunk to 7, but the run reports 512" in err and "sets muon_lr_factor to 3" in err


@pytest.mark.parametrize("line", ["dtype = torch.float64", "optimizer = 'muon'"])
def test_a_store_that_a_run_cannot_follow_draws_a_warning(line, monkeypatch, capsys):
    llmpy.load(n_layer=1, device="cpu", optimizer="muon")
    assert capsys.readouterr().err == ""
    edit(monkeypatch, train_gpt2, "new_model", "    if k is None:", f"    {line}\n    if k is None:")
    llmpy.load(n_layer=1, device="cpu")
    assert "a run's store follows the flags" in capsys.readouterr().err


HALVED = "lambda x, f=Kernels().gelu_forward: f(x) / 2"


@pytest.mark.parametrize(
    "old, new",
    [
        ("k = Kernels(**config.arch.new_kernels)", f"k = Kernels(gelu_forward={HALVED})"),
        (
            "    if store is None:",
            "    k = k.replace(gelu_forward=lambda x, f=k.gelu_forward: f(x) / 2)\n    if store is None:",
        ),
    ],
)
def test_the_kernels_that_new_model_chooses_are_used_once_and_reported(old, new, monkeypatch):
    edit(monkeypatch, train_gpt2, "new_model", old, new)
    model, x = llmpy.load(n_layer=1, device="cpu"), torch.ones(1, 4)
    assert model.k.gelu_forward(x).equal(kernels.gelu_forward(x) / 2) and "as edited: gelu" in str(model.k)


def test_the_store_that_new_model_chooses_is_used_or_offload_is_refused(tokens, monkeypatch, capsys):
    monkeypatch.setattr(train_gpt2, "Mine", type("Mine", (train_gpt2.Store,), {}), raising=False)
    edit(monkeypatch, train_gpt2, "new_model", "store = Store(", "store = Mine(")
    assert type(llmpy.load(n_layer=1, device="cpu").store) is train_gpt2.Mine
    assert "would ignore your edit to Store" in refusal(f"{tokens} --offload cpu", capsys)
