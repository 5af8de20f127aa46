"""python -m dev.gradcheck: it passes what is right, and names the function that has a slip."""

import pytest

import kernels
import train_gpt2
from dev import gradcheck
from llmpy.architectures import llama
from tests.editing import MULT, WINDOW, add_dropout, checkout, define, edit, edit_file
from tests.helpers import python, slow

SMALL = "--shape 1 2 8 5"
SCALE = """
def scale_forward(x, w):
    return x * w.exp()

def scale_backward(dout, x, w, dw):
    dw += (dout * x * w.exp()).sum(0)
    return dout * w.exp()
"""


def verdict(capsys, status=1, options=""):
    found = gradcheck.main(options.split())
    out = capsys.readouterr().out
    assert found == status, out
    return out.splitlines()[-1] if status else out


def test_the_shipped_files_are_right(capsys):
    out = verdict(capsys, 0)
    assert "edited: nothing" in out and "warning" not in out and "T=1024" in out
    each = "attention_backward, classifier, encoder_backward, gelu_backward, layernorm_backward, matmul_backward"
    assert out.count(f"right by themselves: {each}\n") == out.count("right for every weight") == 9


@pytest.mark.parametrize(
    "name, old, new",
    [
        ("encoder_backward", "dwpe[:T] += dout", "dwpe[:T] += 1.01 * dout"),
        ("encoder_backward", "dwte.index_add_(0, tokens.flatten(), dout)", "dwte[tokens.flatten()] += dout"),
        ("layernorm_backward", "- dnorm.mean(1", "- 1.01 * dnorm.mean(1"),
        ("layernorm_backward", "- norm * (dnorm", "- 1.01 * norm * (dnorm"),
        ("layernorm_backward", "db += dout", "db += 1.01 * dout"),
        ("layernorm_backward", "dx += dresidual", "dx += 1.01 * dresidual"),
        ("layernorm_backward", "dw += (dout", "dw[:] = (dout"),
        ("matmul_backward", "(dw, dout.T, x)", "(dw, dout.T, 1.01 * x)"),
        ("matmul_backward", "(dw, dout.T, x)", "(dw.zero_(), dout.T, x)"),
        ("matmul_backward", "return dout @ w", "return 1.01 * dout @ w"),
        ("attention_backward", "dk = dscores.mT", "dk = 1.01 * dscores.mT"),
        ("attention_backward", "expected = (dout", "expected = 1.01 * (dout"),
        slow("attention_backward", "dv = att.mT @ dout", "dv = att.mT @ dout\n    dv[:, :, 512:] *= 1.01"),
        ("gelu_backward", "3 * GELU_CUBIC", "3.03 * GELU_CUBIC"),
        ("gelu_backward", "db += dx", "db += 1.01 * dx"),
        ("classifier", "targets] -= 1", "targets] -= 1.01"),
    ],
)
def test_a_slip_in_a_kernel(name, old, new, monkeypatch, capsys):
    edit(monkeypatch, kernels, name, old, new)
    assert verdict(capsys).startswith(f"WRONG: {name} ")


@pytest.mark.parametrize(
    "name, old, new",
    [
        ("block_backward", "(dln2, dout,", "(dln2, None,"),
        ("block_backward", "(dln1, dx2,", "(dln1, dout,"),
        ("block_backward", "s.ln2, w.fcw, dw.fcw, None", "s.ln2, w.fcw, dw.fcw, dw.fcb"),
        ("block_backward", "dw.ln1w, dw.ln1b", "dw.ln1b, dw.ln1w"),
        ("block_backward", "(dqkv, s.ln1,", "(dqkv, s.ln2,"),
        ("restore_activations", "(s.x2, None", "(s.x1, None"),
        ("chunked_loss", "dlogits = logits", "dlogits = 1.01 * logits"),
        ("backward", "    for l in", "    dx = 1.01 * dx\n    for l in"),
        ("backward_and_reduce_block", "return dx", "return 1.01 * dx"),
        ("embedding_backward", "(dout, tokens", "(1.01 * dout, tokens"),
        ("final_norm_backward", "return k", "return 1.01 * k"),
        ("final_norm_backward", "dw.lnfw, dw.lnfb", "dw.lnfb, dw.lnfw"),
    ],
)
def test_a_slip_in_the_lines_that_call_them(name, old, new, monkeypatch, capsys):
    edit(monkeypatch, train_gpt2, name, old, new)
    assert verdict(capsys).startswith(f"WRONG: {name} ")


@pytest.mark.parametrize("early", ["    model.ranks.reduce(outer.grad)\n", ""])
def test_a_gradient_that_is_sent_too_early_or_never(early, monkeypatch, capsys):
    last = "    arch.embedding_backward("
    edit(monkeypatch, train_gpt2, "backward", "model.ranks.reduce(outer.grad)", "pass", last, early + last)
    assert verdict(capsys).startswith("WRONG: backward adds to the gradient of wte after ranks.reduce has sent")


def test_a_forward_that_is_edited_alone(monkeypatch, capsys):
    edit(monkeypatch, kernels, "gelu_forward", "t = torch.tanh(", "t = torch.sin(")
    assert verdict(capsys).startswith("WRONG: gelu_backward does not match its forward")


def test_a_block_whose_forward_is_edited_alone(monkeypatch, capsys):
    edit(monkeypatch, train_gpt2, "block_forward", "(s.x1, attproj,", "(s.x1, attproj / 2,")
    assert verdict(capsys).startswith("WRONG: block_backward does not mirror the forward pass")


@pytest.mark.slow
def test_a_block_that_is_unlike_the_first_ones(monkeypatch, capsys):
    edit(monkeypatch, train_gpt2, "forward", "        x = s.x2\n", "        x = s.x2\n        branch /= 1 + (l == 9)\n")
    assert verdict(capsys).startswith(
        "WRONG: backward does not mirror the forward pass: the gradient of fcprojw in block 9"
    )


def test_a_slip_behind_a_right_edit(monkeypatch, capsys):
    edit(monkeypatch, train_gpt2, "chunked_loss", "dlogits = logits", "dlogits = 1 * logits")
    edit(monkeypatch, train_gpt2, "forward", "    branch = None", "    x, branch = 2 * x, None")
    assert verdict(capsys).startswith("WRONG: backward does not mirror the forward pass: the gradient of wpe")


def test_a_forward_that_gives_nan(monkeypatch, capsys):
    edit(monkeypatch, kernels, "_scores", WINDOW[0], WINDOW[1].replace("-32", "32"))
    assert verdict(capsys).startswith("WRONG: attention_forward returns NaN")


@pytest.mark.parametrize("rate", ["0.5", "0.5 * (saved is not None)"])
def test_dropout(rate, monkeypatch, capsys):
    add_dropout(monkeypatch, rate)
    out = verdict(capsys, 0, "--shape 2 2 8 5")
    assert "dropout_backward, " in out and ("not that in validation" in out) == ("saved" in rate)
    edit(monkeypatch, kernels, "dropout_backward", "dout * mask", "dout * mask.bool()")
    assert verdict(capsys).startswith("WRONG: dropout_backward ")


def test_a_model_that_refuses_some_shapes_or_all(monkeypatch, capsys):
    edit(monkeypatch, kernels, "_split_heads", "    N, C = x.shape", "    assert NH == 5\n    N, C = x.shape")
    assert "--shape L NH C T" in verdict(capsys)
    assert "L=3, NH=5, C=20, B=2, T=9" in verdict(capsys, 0, "--shape 3 5 20 9")


def test_a_shape_that_is_no_whole_number(monkeypatch, capsys):
    edit(monkeypatch, train_gpt2, "parameter_shapes", '"fcw": (4 * C, C)', '"fcw": (8 * C / 3, C)')
    assert verdict(capsys).startswith("WRONG: parameter_shapes gives fcw the shape (64.0, 24); give a tuple of whole")


def test_a_new_field_of_config_is_not_left_at_one(tmp_path):
    edit_file(checkout(tmp_path) / "train_gpt2.py", *MULT)
    assert "mult=0.875" in python("-m dev.gradcheck", tmp_path, status=1).splitlines()[-1]


@pytest.mark.slow
def test_a_window_in_the_forward_alone_needs_a_long_sequence_to_show(monkeypatch, capsys):
    window = "scores = _scores(q, k)\n    scores[:, :, 600:, :10] = -math.inf"
    edit(monkeypatch, kernels, "attention_forward", "scores = _scores(q, k)", window)
    assert verdict(capsys).startswith("WRONG: attention_backward ")


@pytest.mark.slow
def test_right_edits_pass_kinks_and_all(monkeypatch, capsys):
    edit(monkeypatch, kernels, "_scores", *WINDOW)
    define(monkeypatch, kernels, "def gelu_forward(x):\n    return x.relu()\n")
    define(monkeypatch, kernels, "def gelu_backward(d, x, db):\n    db += (d * (x > 0)).sum(0)\n    return d * (x > 0)")
    out = verdict(capsys, 0)
    assert "edited: attention_forward, attention_backward, gelu_forward, gelu_backward, _scores in kernels.py\n" in out


def test_a_forward_that_leaves_float64_is_not_blamed_on_its_backward(monkeypatch, capsys):
    edit(monkeypatch, kernels, "gelu_forward", "h = _wide(x)", "h = x.float()")
    assert verdict(capsys).startswith("WRONG: gelu_forward is too rough for differences; keep it in float64")


def test_a_kernel_that_raises(monkeypatch, capsys, tmp_path):
    edit_file(checkout(tmp_path) / "kernels.py", "dq = dscores @ k", "dq = dscores @ kk")
    last = python("-m dev.gradcheck", tmp_path, status=1).splitlines()[-1]
    assert (
        last.startswith("WRONG: attention_backward raises NameError") and "called by block_backward in: dqkv = " in last
    )


@pytest.mark.parametrize("old", ["dw += (", "return dout *"])
@pytest.mark.parametrize("called", [True, False])
def test_a_new_op_and_its_weight_are_found(old, called, monkeypatch, capsys):
    define(monkeypatch, kernels, SCALE)
    if called:
        edit(monkeypatch, train_gpt2, "parameter_shapes", '"ln1w": (C,),', '"ln1w": (C,), "gain": (C,),')
        forward = "    s.raw = attproj\n    attproj = k.scale_forward(s.raw, w.gain)\n    s.ln2, s.x2,"
        edit(monkeypatch, train_gpt2, "block_forward", "    s.ln2, s.x2,", forward)
        backward = "(k.scale_backward(dx2, s.raw, w.gain, dw.gain), s.att"
        edit(monkeypatch, train_gpt2, "block_backward", "(dx2, s.att", backward)
    edit(
        monkeypatch,
        kernels,
        "scale_backward",
        old,
        {"dw += (": "dw += 1.01 * (", "return dout *": f"{old} 1.01 *"}[old],
    )
    assert verdict(capsys, 1, SMALL).startswith("WRONG: scale_backward does not match its forward")


def test_what_is_right_but_cannot_be_meant_draws_a_warning(monkeypatch, capsys):
    define(monkeypatch, kernels, SCALE)
    edit(monkeypatch, train_gpt2, "parameter_shapes", '"ln1w": (C,),', '"ln1w": (C,), "idlew": (C, C),')
    edit(monkeypatch, kernels, "_scores", ".triu_(1)", ".triu_(2)")
    out = verdict(capsys, 0, "--shape 2 2 8 5")
    assert "idlew makes no difference to the loss" in out and "depends on later tokens" in out
    assert "scale_backward is right by itself, but the step does not call it" in out


def test_a_copy_of_the_trainer_under_another_name(tmp_path, tokens):
    mine = (checkout(tmp_path) / "train_gpt2.py").replace(tmp_path / "mine.py")
    edit_file(mine, "(dln2, dout,", "(dln2, None,")
    assert "python -m dev.gradcheck --trainer mine.py\n" in python(f"mine.py {tokens} --num_iterations 1", tmp_path)
    assert "\nWRONG: block_backward " in python("-m dev.gradcheck --trainer mine.py", tmp_path, status=1)


def test_an_edited_head_is_named(monkeypatch, capsys):
    edit(monkeypatch, kernels, "head", "torch.mm(x, ", "torch.mm(2 * x, ")
    assert gradcheck.main([]) == 1 and "head is edited" in capsys.readouterr().out


CLAMPED = """
def gelu_forward(x):
    return x.clamp(0, TOP)

def gelu_backward(dout, x, db):
    db += (dx := dout * (x > 0) * (x < TOP if MASKED else 1)).sum(0)
    return dx
"""


@pytest.mark.parametrize("top", [slow(6), slow(50), 1000])
def test_a_threshold_that_small_activations_never_reach(top, monkeypatch, capsys):
    define(monkeypatch, kernels, f"TOP, MASKED = {top}, False\n{CLAMPED}")
    assert verdict(capsys, 1, "" if top < 1000 else SMALL).startswith("WRONG: gelu_backward does not match its forward")
    monkeypatch.setattr(kernels, "MASKED", True)
    assert "warning" not in verdict(capsys, 0, SMALL)


def test_correct_code_that_overflows_at_large_values_is_not_called_wrong(monkeypatch, capsys):
    edit(monkeypatch, kernels, "attention_forward", "scores.amax(3, keepdim=True)", "0 * scores[..., :1]")
    assert "not checked: at these values" in verdict(capsys, 0, SMALL)


@pytest.mark.parametrize("token", [slow("50256"), "256", slow("31337"), "V - 1"])
def test_a_loss_that_is_masked_for_one_token(token, monkeypatch, capsys):
    edit(monkeypatch, kernels, "classifier", "return losses,", f"return losses * (targets != {token}),")
    assert verdict(capsys).startswith("WRONG: classifier ")


@pytest.mark.slow
def test_llama_and_a_field_from_config(capsys):
    out = verdict(capsys, 0, "--architecture llama --config NKV=2,rope_base=7")
    assert "passed over" in out and "tied=False, rope_base=7.0" in out and "warning" not in out
    assert "repeat_kv_backward, rmsnorm_backward, rope_backward, swiglu_backward" in out


def test_at_trained_weights_on_real_text(llamas, monkeypatch, capsys):
    out = verdict(capsys, 0, f"--model {llamas / 'untied'}")
    assert out.count("right for every weight") == 1 and "NKV=2, F=40, tied=False" in out
    edit(monkeypatch, llama, "swiglu_forward", "_wide(gate)", "_wide(gate).clamp(max=2)")
    assert verdict(capsys, 1, f"--model {llamas / 'untied'}").startswith("WRONG: swiglu_backward ")
