"""An edit from Python is what runs, and the rest of the trainer follows it or says that it cannot."""

import functools
import re
import shutil

import pytest
import torch

import dist
import kernels
import llmpy
import train_gpt2
from llmpy import inference, machine, memory, twins
from llmpy.architectures import find_edits, llama, op_of
from llmpy.twins import fused
from tests.editing import WINDOW, add_dropout, define, edit
from tests.helpers import CONFIG, CPU, build, pair, random_batch, refusal, run, settings_for, slow, tensors, train

GATEW = '"ln2b": (C,)}', '"ln2b": (C,), "gatew": (C, 3), "gainw": (5,), "cube": (2, 3, 4), "shift": ()}'


def chosen():
    return twins.choose(CONFIG, CPU, settings_for())


# ---------------------------------------------------------------------------------------------------------------------
# Twins


def logged(function):
    @functools.wraps(function)
    def call(*args):
        return function(*args)

    return call


@pytest.mark.parametrize(
    "name, value, ops",
    [
        ("LAYERNORM_EPS", 1.00001e-5, {"layernorm"}),
        ("GELU_CUBIC", 0.0447151, {"gelu"}),
        ("_merge_heads", logged(kernels._merge_heads), {"attention"}),
        ("_wide", lambda x: x, {"encoder", "layernorm", "matmul", "attention", "gelu", "classifier"}),
        ("gelu_forward", torch.relu, {"gelu"}),
        ("gelu_backward", logged(kernels.gelu_backward), {"gelu"}),
        ("adamw", functools.partial(kernels.adamw), {"adamw"}),
    ],
)
def test_a_constant_a_helper_or_a_function_replaced_from_a_notebook(name, value, ops, monkeypatch, capsys):
    monkeypatch.setattr(kernels, name, value)
    k = chosen()
    assert set(re.search(r"as edited: ([\w, ]+)", str(k))[1].split(", ")) == ops
    assert all(
        getattr(k, function) is getattr(kernels, function) for function in vars(kernels) if op_of(function) in ops
    )
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "name",
    ["block_forward", "parameter_shapes", "initialize", "forward", "chunked_loss", "backward", "update", "new_model"],
)
def test_a_function_of_the_trainer_that_is_assigned_runs_and_is_announced(name, monkeypatch, tokens, capsys):
    calls, original = [], getattr(train_gpt2, name)
    counted = functools.wraps(original)(lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    monkeypatch.setattr(train_gpt2, name, counted)
    assert run(f"{tokens} --num_iterations 2") == 0
    assert calls and re.search(rf"^edited .*\b{name}\b", capsys.readouterr().out, re.M)


def test_so_does_a_function_of_llama_py(monkeypatch):
    monkeypatch.setattr(llama, "_rotate", lambda x, *_: 3 * x)
    k = build(llama.Config(1, 1, 2)).k
    assert k.rope_forward(1, 1, 2, 10) == 3 and k.chosen["rope"] == "as edited"


@pytest.mark.parametrize(
    "module, name",
    [(train_gpt2, x) for x in ("Store", "Config", "Run", "WEIGHT_DECAY")] + [(kernels, "Kernels"), (dist, "join")],
)
def test_a_name_that_was_copied_at_import_cannot_be_assigned(module, name, monkeypatch, tokens, capsys):
    original = getattr(module, name)
    monkeypatch.setattr(module, name, type(name, (original,), {}) if isinstance(original, type) else 0.5)
    assert f"{name} has been assigned, but the run would use the original" in refusal(tokens, capsys)


def test_a_model_keeps_its_kernels_and_knows_what_it_holds(monkeypatch):
    model = build()
    monkeypatch.setattr(kernels, "gelu_forward", torch.relu)
    assert not find_edits(CONFIG, model.k).to_forward_pass
    model.k.attention_forward = functools.partial(kernels.attention_forward)
    assert list(find_edits(CONFIG, model.k).to_forward_pass) == ["attention_forward"]


def test_an_edited_new_model_chooses_the_kernels_and_the_store(monkeypatch, tokens, capsys):
    monkeypatch.setattr(train_gpt2, "Mine", type("Mine", (train_gpt2.Store,), {}), raising=False)
    changes = "store = Store(", "store = Mine(", "Kernels(**config.arch.new_kernels)", "Kernels(gelu_forward=abs)"
    edit(monkeypatch, train_gpt2, "new_model", *changes)
    model = llmpy.load(n_layer=1, device="cpu")
    assert type(model.store) is train_gpt2.Mine and model.k.gelu_forward is abs
    assert "would ignore your edit to Store or new_model" in refusal(f"{tokens} --offload cpu", capsys)


def test_an_edited_block_gets_safe_settings(monkeypatch):
    def choices():
        s = settings_for(large, "--batch_size 8 --sequence_length 1024")
        versions = twins.choice.versions("layernorm", large, machine.DescribedGpu(), s, find_edits(large))
        budget = settings_for(options="--memory_budget 4GB --batch_size 1 --loss_chunk 0 --offload none")
        planned = {x.recompute for x in memory.candidates(budget, memory.MemoryPredictor(CONFIG, CPU, 1))}
        return s.recompute, versions[0], planned

    large = train_gpt2.Config(12, 12, 768)
    recompute, version, planned = choices()
    assert (recompute, version) == (2, "Triton") and planned > {0}
    edit(monkeypatch, train_gpt2, "block_forward", "k.gelu_forward(s.fch)", "2 * k.gelu_forward(s.fch)")
    assert choices() == (0, "fused", {0})


def test_an_edited_backward_pass_sends_no_gradient_early(monkeypatch):
    assert settings_for().overlap == 1 and build().ranks.may_split
    edit(monkeypatch, train_gpt2, "backward", "    if reduce:\n", "    outer.dw.lnfb += dx.sum(0)\n    if reduce:\n")
    assert settings_for().overlap == 0 and not build().ranks.may_split


def test_a_slip_is_not_blamed_on_the_twin(monkeypatch, tokens, capsys):
    edit(monkeypatch, kernels, "layernorm_backward", "dnorm - dnorm.mean", "dnorm + dnorm.mean")
    assert run(f"{tokens} --num_iterations 1") == 0
    out, err = capsys.readouterr()
    assert "not using" not in err and re.search(r"edited +layernorm_backward: .*dev.gradcheck", out)


def test_a_twin_that_is_wrong_on_this_device_still_gives_way(monkeypatch, capsys):
    monkeypatch.setattr(fused, "gelu_forward", torch.relu)
    assert chosen().gelu_forward is kernels.gelu_forward
    assert "not using the fused gelu kernel: gelu_forward's out differs" in capsys.readouterr().err


def test_a_twin_spares_a_dout_that_an_edited_block_wants_again(monkeypatch):
    again = "    dw.attprojb += dgelu[0, :16]\n    dln2 = k"
    edit(monkeypatch, train_gpt2, "block_backward", "    dln2 = k", again)
    models = [pair(options=f"--kernels {name}")[0] for name in ("auto", "plain")]
    for model in models:
        train_gpt2.forward_backward(model, random_batch(CONFIG, 2, 5))
    assert models[0].k.chosen["gelu"] == "fused"
    torch.testing.assert_close(*(tensors(model, "grad") for model in models))


def test_recomputation_that_an_edit_has_not_reached_is_refused(monkeypatch, tokens, capsys):
    change = "k.gelu_forward(s.fch)", "2 * k.gelu_forward(s.fch)"
    edit(monkeypatch, train_gpt2, "block_forward", *change)
    assert "--recompute 1 changes the gradient" in refusal(f"{tokens} --recompute 1", capsys)
    edit(monkeypatch, train_gpt2, "restore_activations", *change)
    assert run(f"{tokens} --recompute 1 --num_iterations 1") == 0


@pytest.mark.parametrize("rate", ["0.5", slow("0.5 * (saved is not None)")])
def test_dropout_obeys_the_seed_and_resumes_along_its_curve(rate, monkeypatch, tokens, tmp_path):
    options = f"{tokens} --num_iterations 4 --checkpoint_every 2"
    stock = train(options, tmp_path / "stock")
    add_dropout(monkeypatch, rate)
    before, whole = torch.get_rng_state(), train(options, tmp_path / "run")
    assert whole != stock and torch.get_rng_state().equal(before)
    shutil.rmtree(tmp_path / "run/step_000004")
    torch.rand(1)
    assert train(f"{options} --resume 1", tmp_path / "run") == whole


def test_an_edited_loss_says_that_it_cannot_be_compared(monkeypatch, tokens, capsys):
    edit(monkeypatch, kernels, "classifier", "total.log() -", "1 + total.log() -")
    assert run(f"{tokens} --num_iterations 1") == 0
    assert "in validation too, is the edited classifier's" in capsys.readouterr().err


TILED = """
import torch, kernels

def attention_forward(qkv, B, NH):
    out, lse = kernels.attention_forward(qkv, B, NH)
    out.view(B, -1, out.shape[1])[:, 128:] *= 1.01  # from its second tile on
    return out, lse
"""


def test_a_users_kernel_is_checked_at_the_runs_own_shapes(tokens, tmp_path, capsys):
    (tmp_path / "tiled.py").write_text(TILED)
    options = f"{tokens} --batch_size 1 --num_iterations 1 --kernels {tmp_path / 'tiled.py'} --sequence_length"
    assert "is wrong at B=1 and T=256: attention_forward's" in refusal(f"{options} 256", capsys)
    assert run(f"{options} 128") == 0


def test_a_twin_of_an_edited_op_is_refused(tokens, tmp_path, monkeypatch, capsys):
    (tmp_path / "tiled.py").write_text(TILED)
    edit(monkeypatch, kernels, "_scores", *WINDOW)
    assert "attention is edited or new" in refusal(f"{tokens} --kernels {tmp_path / 'tiled.py'}", capsys)


# ---------------------------------------------------------------------------------------------------------------------
# Sampling


def greedy(model, prompt, count, window):
    """Each token from a whole forward pass."""
    tokens = list(prompt)
    for _ in range(count):
        lnf = train_gpt2.forward(model, torch.tensor([tokens[-window:]]))
        tokens.append(int((llmpy.weight(model, "wte")[: model.config.V] @ lnf[-1]).argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    "module, name, old, new",
    [
        (kernels, "_scores", WINDOW[0], WINDOW[1].replace("32", "2")),
        (kernels, "gelu_forward", "h = _wide(x)", "h = _wide(x).cumsum(0)"),
        (train_gpt2, "block_forward", "(s.qkv, B", "(s.qkv * torch.arange(len(x))[:, None].cos(), B"),
    ],
)
def test_an_edited_model_samples_from_its_whole_window(module, name, old, new, monkeypatch):
    stock = inference.next_tokens(pair()[0], [1, 2], 20, temperature=0, window=8)
    edit(monkeypatch, module, name, old, new)
    model, _ = pair()
    assert inference.next_tokens(model, [1, 2], 20, temperature=0, window=8) == greedy(model, [1, 2], 20, 8) != stock


def test_an_edited_head_is_what_samples(monkeypatch):
    edit(
        monkeypatch,
        train_gpt2,
        "chunked_loss",
        "        losses[first",
        "        logits[:, 7] = 99\n        losses[first",
    )
    assert inference.next_tokens(build(), [1], 3) == [7, 7, 7]


def test_plain_kernels_sample_without_pytorchs_attention(monkeypatch):
    with_cache = inference.next_tokens(pair()[0], [1, 2], 20, temperature=0, window=8)
    model, _ = pair(options="--kernels plain")
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    assert inference.next_tokens(model, [1, 2], 20, temperature=0, window=8) == with_cache
    with pytest.raises(AttributeError):
        inference.next_tokens(build(), [1, 2], 1)


# ---------------------------------------------------------------------------------------------------------------------
# The shape table


def test_a_new_function_is_on_k(monkeypatch):
    define(monkeypatch, kernels, "def twice(x):\n    return 2 * x\n")
    assert kernels.Kernels().twice(2) == build().k.twice(2) == 4


@pytest.mark.parametrize("options", ["", "--kernels plain", "--offload cpu"])
def test_matrices_decay_and_start_random_wherever_they_stand(options, monkeypatch):
    edit(monkeypatch, train_gpt2, "parameter_shapes", *GATEW)
    model = build(options=options)
    before = tensors(model, "weights")
    assert 0.01 < before[1, "gatew"].std() < 0.03 and before[1, "gainw"].eq(1).all() and before[1, "shift"] == 0
    train_gpt2.train_step(model, [random_batch(CONFIG, 2, 5)], lr=1e-12, weight_decay=0.5e12)
    for key, after in tensors(model, "weights").items():
        torch.testing.assert_close(after, before[key] * (0.5 if after.dim() >= 2 else 1), rtol=0, atol=1e-8)


def test_each_shard_of_zero_decays_its_own_part_of_the_matrices():
    shapes = {"b": (100,), "w": (10, 20), "scale": (90,), "lastw": (7, 9)}
    layouts = [train_gpt2.Layout(shapes, rank, 4, zero=True) for rank in range(4)]
    flat = torch.zeros(layouts[0].size)
    for layout in layouts:
        flat[layout.shard][: layout.n_decay] = 1
    assert {name: x.mean() for name, x in layouts[0].views(flat).items()} == {"b": 0, "w": 1, "scale": 0, "lastw": 1}


def test_flops_follow_the_table(monkeypatch):
    before = machine.flops_per_token(CONFIG, 8)
    edit(monkeypatch, train_gpt2, "parameter_shapes", '"ln2b": (C,)}', '"ln2b": (C,), "gatew": (4 * C, C)}')
    assert machine.flops_per_token(CONFIG, 8) - before == 6 * CONFIG.L * 4 * CONFIG.C**2


def test_new_weights_of_any_shape_are_saved_and_loaded(monkeypatch, tmp_path):
    edit(monkeypatch, train_gpt2, "parameter_shapes", *GATEW, '"lnfb": (C,)}', '"lnfb": (C,), "gatew": (2, C)}')
    model = build()
    llmpy.save(model, tmp_path)
    torch.testing.assert_close(tensors(llmpy.load(tmp_path, device="cpu"), "weights"), tensors(model, "weights"))


@pytest.mark.parametrize(
    "old, new, options, message",
    [
        ('"ln2b": (C,)}', '"ln2b": (C,), "lnfw": (C,)}', "", "two tensors of one name"),
        (*GATEW, "--write_tensors 1", "llm.c's files hold GPT-2"),
        ("[block] * config.L", '[block | {"x": (3,)}] + [block] * (config.L - 1)', "--offload cpu", "tables differ"),
    ],
)
def test_what_cannot_follow_is_refused_before_the_first_step(
    old, new, options, message, monkeypatch, tokens, tmp_path, capsys
):
    edit(monkeypatch, train_gpt2, "parameter_shapes", old, new)
    assert message in refusal(f"{tokens} {options} --output_dir {tmp_path / 'run'}", capsys)
