"""An edit to kernels.py or train_gpt2.py is what runs, and the rest follows it or says that it cannot."""

import ast
import functools
import json
import re
import shutil
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch

import kernels
import llmpy
import train_gpt2
from llmpy import inference, machine, twins
from llmpy.architectures.edits import STOCK_KERNELS, STOCK_STEP, current_digests, find_edits
from llmpy.twins import fused
from llmpy.twins.cases import OPS
from tests.editing import MULT, WINDOW, add_dropout, checkout, define, edit, edit_file
from tests.helpers import (
    CONFIG,
    CPU,
    ROOT,
    build,
    metrics,
    pair,
    python,
    random_batch,
    refusal,
    run,
    settings_for,
    tensors,
    train,
    with_transformers,
)

TWINS = "plain: encoder; fused: layernorm, matmul, gelu, classifier, norm, adamw, head; flash (CPU): attention"
GATEW = '"ln2b": (C,)}', '"ln2b": (C,), "gatew": (C, 3), "gainw": (5,), "cube": (2, 3, 4), "shift": ()}'


def chosen():
    return twins.choose(CONFIG, CPU, settings_for(), CONFIG.maxT)


# ---------------------------------------------------------------------------------------------------------------------
# Twins


def test_the_shipped_text_gets_every_twin():
    stock = STOCK_KERNELS, STOCK_STEP
    assert current_digests() == stock, "bring the twins into line, then run python -m dev.figures digests"
    assert str(chosen()) == TWINS and not find_edits(CONFIG).parts


def test_so_does_the_installed_package(wheel, tokens, tmp_path):
    output = python(f"-m llmpy {tokens} --num_iterations 1", tmp_path, PYTHONPATH=str(wheel))
    assert TWINS in output and "edited" not in output


def test_comments_docstrings_annotations_and_layout_are_no_edits(tokens, tmp_path):
    for path in checkout(tmp_path) / "kernels.py", tmp_path / "train_gpt2.py":
        text = ast.unparse(ast.parse(path.read_text(encoding="utf-8")))
        path.write_text("# notes\n\n" + text.replace('"""x', '"""Note. x').replace("dout: Tensor", "dout"))
    output = python(f"train_gpt2.py {tokens} --num_iterations 1", tmp_path)
    assert TWINS in output and "edited" not in output and "warning" not in output


def test_a_sliding_window_is_what_trains_and_validates(tokens, tmp_path):
    options = f"{tokens} --batch_size 2 --sequence_length 128 --num_iterations 6 --learning_rate 0.03"
    stock = train(options, tmp_path / "stock")
    edit_file(checkout(tmp_path) / "kernels.py", *WINDOW)
    output = python(f"train_gpt2.py {options} --output_dir auto", tmp_path)
    python(f"train_gpt2.py {options} --output_dir plain --kernels plain", tmp_path)
    for key in "loss", "val_loss":
        assert metrics(tmp_path / "auto", key) == pytest.approx(metrics(tmp_path / "plain", key), abs=1e-5)
    assert metrics(tmp_path / "auto") != pytest.approx(stock, abs=1e-4)
    assert "as edited: attention\n" in output and "fused: layernorm, matmul" in output and "warning" not in output
    assert re.search(r"^edited +attention_forward, attention_backward: .*python -m dev.gradcheck$", output, re.M)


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
        ("_wide", lambda x: x, set(OPS) - {"norm", "adamw"}),
        ("gelu_forward", torch.relu, {"gelu"}),
        ("gelu_backward", logged(kernels.gelu_backward), {"gelu"}),
        ("adamw", functools.partial(kernels.adamw), {"adamw"}),
    ],
)
def test_a_constant_a_helper_or_a_function_replaced_from_a_notebook(name, value, ops, monkeypatch, capsys):
    monkeypatch.setattr(kernels, name, value)
    k = chosen()
    assert set(re.search(r"as edited: ([\w, ]+)", str(k))[1].split(", ")) == ops
    assert all(getattr(k, function) is getattr(kernels, function) for op in ops for function in OPS[op])
    assert capsys.readouterr().err == ""


def test_a_cell_that_repeats_the_shipped_text_keeps_the_twin(monkeypatch):
    edit(monkeypatch, kernels, "gelu_forward", "h = _wide(x)", "h = _wide(\n        x  # at least fp32\n    )")
    assert str(chosen()) == TWINS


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


def test_a_file_that_has_changed_since_it_was_imported(tmp_path):
    script = "import llmpy, kernels, pathlib; p = pathlib.Path('kernels.py')\n"
    script += "p.write_text(p.read_text().replace('(x**2).sum()', '(x**4).sum()')); llmpy.load(n_embd=8, n_head=1)"
    (checkout(tmp_path) / "notebook.py").write_text(script)
    assert "kernels.py has changed on the disk" in python("notebook.py", tmp_path)


def test_recomputation_that_an_edit_has_not_reached_is_refused(monkeypatch, tokens, capsys):
    edit(monkeypatch, train_gpt2, "block_forward", "k.gelu_forward(s.fch)", "2 * k.gelu_forward(s.fch)")
    assert "restore_activations does not repeat" in refusal(f"{tokens} --recompute 1", capsys)


def test_so_is_recomputation_that_misses_only_a_later_block(monkeypatch, tokens, capsys):
    edit(monkeypatch, train_gpt2, "block_forward", "NH: int)", "NH: int, gain=1)", "(s.fch)", "(gain * s.fch)")
    edit(monkeypatch, train_gpt2, "forward", "B, config.NH)", "B, config.NH, 1 + (l == 3))")
    assert "restore_activations does not repeat" in refusal(f"{tokens} --n_layer 4 --recompute 3", capsys)


@pytest.mark.parametrize("rate", ["0.5", "0.5 * (saved is not None)"])
def test_dropout_obeys_the_seed_and_resumes_along_its_curve(rate, monkeypatch, tokens, tmp_path, capsys):
    options = f"{tokens} --num_iterations 4 --checkpoint_every 2"
    stock = train(options, tmp_path / "stock")
    add_dropout(monkeypatch, rate)
    before, whole = torch.get_rng_state(), train(options, tmp_path / "run")
    assert whole != stock and torch.get_rng_state().equal(before)
    assert capsys.readouterr().err.count("is random in validation") == ("saved" not in rate)
    shutil.rmtree(tmp_path / "run/step_000004")
    torch.rand(1)
    assert train(f"{options} --resume 1", tmp_path / "run") == whole


def test_an_edited_loss_says_that_it_cannot_be_compared(monkeypatch, tokens, capsys):
    edit(monkeypatch, kernels, "classifier", "total.log() -", "1 + total.log() -")
    assert run(f"{tokens} --num_iterations 1") == 0
    assert "in validation too, is the edited classifier's" in capsys.readouterr().err


def test_a_model_whose_helper_has_changed_under_it(monkeypatch):
    model = build(options="--kernels plain")
    edit(monkeypatch, kernels, "_scores", *WINDOW)
    assert str(model.k).endswith("a helper or a constant: attention_forward, attention_backward")


def test_settings_in_a_namespace_and_a_module_imported_on_the_spot(monkeypatch):
    mine = ModuleType("mine")
    monkeypatch.setitem(sys.modules, "mine", mine)
    monkeypatch.setattr(kernels, "TRIAL", SimpleNamespace(), raising=False)
    define(monkeypatch, kernels, "def gelu_forward(x):\n    from mine import act\n    return act(x) * TRIAL.scale")
    digests = []
    for mine.act, kernels.TRIAL.scale in (torch.relu, 1), (torch.abs, 1), (torch.abs, 8), (torch.relu, 1):
        digests.append(find_edits(CONFIG).parts["gelu_forward"])
    assert len(set(digests)) == 3 and digests[0] == digests[3]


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
    assert "is wrong: at the run's B=1 and T=256, attention_forward's" in refusal(f"{options} 256", capsys)
    assert run(f"{options} 128") == 0


def test_a_backward_alone_says_where_its_forward_went(tokens, tmp_path, capsys):
    (tmp_path / "half.py").write_text("import kernels\ndef gelu_backward(*args): return kernels.gelu_backward(*args)")
    assert run(f"{tokens} --num_iterations 1 --kernels {tmp_path / 'half.py'}") == 0
    out, err = capsys.readouterr()
    assert "has no gelu_forward, so that goes back from fused to plain" in err
    assert "gelu_forward; " in out and "half.py: gelu_backward" in " ".join(out.split())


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


def test_a_table_in_another_order_is_no_edit(monkeypatch, tmp_path):
    model = build()
    llmpy.save(model, tmp_path)
    edit(monkeypatch, train_gpt2, "parameter_shapes", "return [block] *", "return [dict(reversed(block.items()))] *")
    assert not find_edits(CONFIG).parts
    torch.testing.assert_close(tensors(llmpy.load(tmp_path, device="cpu"), "weights"), tensors(model, "weights"))


@pytest.mark.parametrize(
    "old, new, options, message",
    [
        ('"ln2b": (C,)}', '"ln2b": (C,), "lnfw": (C,)}', "", "two tensors called ln_f.weight; rename lnfw"),
        (*GATEW, "--write_tensors 1", "llm.c's files hold GPT-2"),
        ("[block] * config.L", '[block | {"x": (3,)}] + [block] * (config.L - 1)', "--offload cpu", "tables differ"),
    ],
)
def test_what_cannot_follow_is_refused_before_the_first_step(
    old, new, options, message, monkeypatch, tokens, tmp_path, capsys
):
    edit(monkeypatch, train_gpt2, "parameter_shapes", old, new)
    assert message in refusal(f"{tokens} {options} --output_dir {tmp_path / 'run'}", capsys)


def test_a_plan_that_cannot_follow_says_so(monkeypatch, capsys):
    edit(monkeypatch, kernels, "gelu_forward", "h = _wide(x)", "h = _wide(x) / max(1, x.max().item())")
    assert run("--device cpu --plan 1") == 0
    assert "counted as GPT-2's, since a trace of the edited step raised" in capsys.readouterr().out


# ---------------------------------------------------------------------------------------------------------------------
# Checkpoints


def test_a_checkpoint_knows_its_maths(monkeypatch, tokens, tmp_path, capsys):
    def resumed(steps):
        capsys.readouterr()
        assert run(f"{tokens} --output_dir {tmp_path / 'run'} --resume 1 --num_iterations {steps}") == 0
        return capsys.readouterr().err, json.loads((tmp_path / f"run/step_00000{steps}/config.json").read_text())

    with monkeypatch.context() as editing:
        edit(editing, kernels, "_scores", *WINDOW)
        assert resumed(1)[0] == resumed(2)[0] == ""
        warning, config = resumed(3)
        assert config["model_type"] == "llmpy-edited" and "architectures" not in config
        code = "try: transformers.AutoModelForCausalLM.from_pretrained('run/step_000003')\n"
        assert "llmpy-edited" in with_transformers(tmp_path, code + "except ValueError as error: result = str(error)")
    llmpy.load(tmp_path / "run", device="cpu")
    assert "was made with different code in attention_forward; unless" in capsys.readouterr().err
    warning, config = resumed(4)
    assert "different code in attention_forward, attention_backward; unless" in warning
    assert config["model_type"] == "gpt2" and "edits" not in config


def test_a_new_field_of_config_comes_back_with_its_checkpoint(tmp_path):
    edit_file(checkout(tmp_path) / "train_gpt2.py", *MULT)
    script = "import llmpy, train_gpt2 as t; llmpy.save(t.new_model(t.Config(1, 1, 8, 257, mult=4.0)), 'run')\n"
    (tmp_path / "notebook.py").write_text(script + "assert llmpy.load('run', device='cpu').config.mult == 4")
    assert python("notebook.py", tmp_path) == "warning: run has Config.mult = 4.0, which is used, not 1.0\n"


def test_a_run_that_resumes_under_another_schedule(monkeypatch, tokens, tmp_path, capsys):
    with monkeypatch.context() as editing:
        edit(editing, train_gpt2, "learning_rate", "return peak * (decay_frac", "return 2 * peak * (decay_frac")
        train(f"{tokens} --num_iterations 2", tmp_path / "run")
    train(f"{tokens} --num_iterations 3 --resume 1", tmp_path / "run")
    assert "different code in learning_rate;" in capsys.readouterr().err


def test_another_optimizer_still_trains_gpt2(monkeypatch, tmp_path, capsys):
    with monkeypatch.context() as editing:
        edit(editing, kernels, "adamw", "master - lr * change", "master - lr * change.sign()")
        config = json.loads((llmpy.save(build(), tmp_path) / "config.json").read_text())
    assert config["model_type"] == "gpt2" and list(config["edits"]) == ["adamw"]
    llmpy.load(tmp_path, device="cpu")
    assert capsys.readouterr().err == ""


def test_the_releases_checkpoint_is_stock(monkeypatch, capsys):
    released = ROOT / "tests/released/run/step_000003"
    llmpy.load(released, device="cpu")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(kernels, "LAYERNORM_EPS", 1e-3)
    llmpy.load(released, device="cpu")
    assert "different code in layernorm_forward" in capsys.readouterr().err
    edit(monkeypatch, train_gpt2, "parameter_shapes", *GATEW)
    llmpy.load(released, device="cpu")
    assert "does not have the weights gatew, gainw, cube, shift" in capsys.readouterr().err
