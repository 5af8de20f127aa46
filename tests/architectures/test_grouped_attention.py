"""Llama's attention: its twins copy no keys or values, and give way to any other version of the ops inside it."""

import pytest
import torch

import kernels
import llmpy
import train_gpt2
from dist import UserError
from llmpy import inference, twins
from llmpy.architectures import llama
from llmpy.twins.cases import Case, check
from tests import fake_cuda
from tests.editing import edit
from tests.helpers import CPU, ROOT, build, random_batch, tensors

CONFIG = llama.Config(2, 6, 48, 50, NKV=2)
SMALL = {"n_layer": 2, "n_head": 6, "n_embd": 48, "config": "NKV=2", "device": "cpu"}
RELEASED = ROOT / "tests/released/a338ae4/llama.py"
A_LLAMA = "import kernels\nfrom llmpy.architectures import llama\nConfig = llama.Config\n"


def gradient(model):
    train_gpt2.forward_backward(model, random_batch(model.config, 2, 9))
    return torch.cat([x.flatten() for x in tensors(model, "grad").values()])


def forbid_copies(monkeypatch):
    monkeypatch.setattr(torch, "stack", lambda *_, **__: pytest.fail("repeat_kv_forward ran"))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("NKV, B, T", [(1, 1, 1), (2, 3, 7), (3, 1, 600), (6, 2, 5)])
def test_the_cpus_twin(NKV, B, T, dtype):
    config = llama.Config(1, 6, 48, NKV=NKV)
    spec = kernels.Kernels(**config.arch.new_kernels)
    twin = spec.replace(**twins.functions("grouped_attention", "flash (CPU)", spec))
    assert check("grouped_attention", twin, spec, Case(config, B, T, dtype, CPU.where)) is None


def test_the_twin_takes_inputs_whose_rows_are_strided():
    """The CPU's operator would return garbage."""
    k, inputs = build(CONFIG).k, [torch.randn(width, 10).T for width in (48, 16, 16)]
    expected, _ = llama.grouped_attention_forward(*inputs, 2, 6, 2, kernels.Kernels(**CONFIG.arch.new_kernels))
    torch.testing.assert_close(k.grouped_attention_forward(*inputs, 2, 6, 2, k)[0], expected)


@pytest.mark.parametrize(
    "capability, T, operator", [((9, 0), 128, "cuDNN"), ((9, 0), 9, "flash"), ((8, 0), 128, "flash")]
)
def test_a_gpus_operators_get_the_shared_heads(capability, T, operator):
    with fake_cuda.gpu(capability) as gpu:
        model = build(CONFIG, "--sequence_length 128", device=gpu)
        gpu.cuda.calls.clear()
        gpu.cuda.heads.clear()
        train_gpt2.forward_backward(model, random_batch(CONFIG, 1, T))
    assert gpu.cuda.calls.count(operator) == 4 and gpu.cuda.heads == {(6, 2)}


def test_neither_training_nor_sampling_copies_them(monkeypatch):
    model = build(CONFIG, "--recompute 3")
    forbid_copies(monkeypatch)
    train_gpt2.forward_backward(model, random_batch(CONFIG, 2, 9))
    assert len(inference.next_tokens(model, [1, 2, 3], 4)) == 4


def test_an_edit_to_kernels_py_reaches_llama(monkeypatch):
    before = gradient(build(CONFIG))
    edit(monkeypatch, kernels, "_scores", ".triu_(1)", ".triu_(2)")
    model = build(CONFIG)
    assert "as edited: attention" in str(model.k) and model.k.chosen["grouped_attention"] == "plain"
    assert gradient(model).equal(gradient(model := build(CONFIG, "--flash 0"))) and not gradient(model).allclose(before)


@pytest.mark.parametrize("name, home", [("attention_forward", "kernels"), ("repeat_kv_backward", "llama")])
@pytest.mark.parametrize("flag", ["architecture", "kernels"])
def test_a_files_version_of_an_op_inside_it_runs(flag, name, home, tmp_path, capsys):
    start = A_LLAMA if flag == "architecture" else A_LLAMA.replace("Config = llama.Config", "")
    (tmp_path / "mine.py").write_text(f"{start}def {name}(*args): print('mine'); return {home}.{name}(*args)")
    model = llmpy.load(**SMALL, **{"architecture": "llama", flag: tmp_path / "mine.py"})
    assert "never calls" not in capsys.readouterr().err
    found = gradient(model)
    assert capsys.readouterr().out == "mine\n" * 2
    torch.testing.assert_close(found, gradient(llmpy.load(**SMALL, architecture="llama")), rtol=1e-4, atol=1e-5)


def test_a_twin_that_pairs_the_wrong_heads_is_refused(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch, kernels\n"
        "def grouped_attention_forward(query, key, value, B, NH, NKV, k):\n"
        "    qkv = torch.cat([query, key.repeat(1, NH // NKV), value.repeat(1, NH // NKV)], dim=1)\n"
        "    return kernels.attention_forward(qkv, B, NH)\n"
    )
    with pytest.raises(UserError, match="grouped_attention_forward's out differs from the plain version"):
        llmpy.load(**SMALL, architecture="llama", kernels=tmp_path / "mine.py")


def test_a_copy_of_the_released_llama_py_computes_the_same(capsys):
    old, new = (llmpy.load(**SMALL, architecture=name) for name in (RELEASED, "llama"))
    assert "flash (CPU): attention" in str(old.k)
    torch.testing.assert_close(gradient(old), gradient(new), rtol=1e-4, atol=1e-5)
    assert llmpy.generate(old, "ab", 20) == llmpy.generate(new, "ab", 20) and capsys.readouterr().err == ""
