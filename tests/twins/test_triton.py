"""The Triton kernels without a GPU: run by the interpreter, compiled ahead of time, and counted."""

import os
import re

import pytest
import torch

import dist
import kernels
import train_gpt2
from dev import attention, bench, lab, traffic
from llmpy import inference, twins
from llmpy.architectures import llama
from llmpy.formats import huggingface
from llmpy.twins.cases import TOLERANCE, Case, check, disagreement
from tests import fake_cuda
from tests.editing import edit
from tests.helpers import CONFIG, CPU, ROOT, build, gradient_error, metrics, pair, python, random_batch, slow, train
from tests.llamas import BATCH, worst_error
from train_gpt2 import Config, Stored

triton_kernels = pytest.importorskip("llmpy.twins.triton_kernels", reason="needs Triton")
triton_attention = pytest.importorskip("dev.triton_attention")
TRITON_OPS, TRITON_LLAMA_OPS = ["layernorm", "matmul", "gelu", "classifier", "adamw"], ["rmsnorm", "rope", "swiglu"]
interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="a GPU runs the real ones")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")  # the interpreter's


@pytest.fixture
def gpu(monkeypatch):
    with fake_cuda.gpu() as device:
        monkeypatch.setattr(dist.Device, "triton", property(lambda self: bool(self.cuda)))
        yield device


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)])
@pytest.mark.parametrize("C, V, B, T", [slow(8, 2, 1, 1), (200, 129, 3, 23), slow(1600, 50257, 1, 3)])
@pytest.mark.parametrize("op", TRITON_OPS)
def test_each_kernel_matches_kernels_py(op, C, V, B, T, dtype, gpu):
    dtype = torch.float16 if (op, dtype) == ("matmul", torch.float32) else dtype  # that twin is for half precision
    twin = kernels.Kernels(**twins.functions(op, "Triton"))
    assert check(op, twin, kernels, Case(Config(1, 1, C, V), B, T, dtype, CPU.where)) is None


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16), slow(torch.float16)])
@pytest.mark.parametrize(
    "NH, NKV, C, F, B, T", [(1, 1, 2, 1, 1, 1), (5, 1, 200, 203, 3, 23), slow(9, 3, 576, 1536, 2, 5)]
)
@pytest.mark.parametrize("op", TRITON_LLAMA_OPS)
def test_each_of_llamas_kernels_matches_llama_py(op, NH, NKV, C, F, B, T, dtype):
    config = llama.Config(1, NH, C, NKV=NKV, F=F)
    spec = kernels.Kernels(**config.arch.new_kernels)
    functions = twins.functions(op, "Triton", spec)
    assert [function.__module__ for function in functions.values()] == [triton_kernels.__name__] * 2
    assert check(op, spec.replace(**functions), spec, Case(config, B, T, dtype, CPU.where)) is None


@interpreted
@pytest.mark.parametrize(
    "name, arguments",
    [
        ("swiglu_forward", lambda x, y: (x, y)),
        ("swiglu_backward", lambda x, y: (y, x, y)),
        ("rmsnorm_forward", lambda x, y: (x, y, y[0].clone(), 0)),
        ("rope_forward", lambda x, y: (x, 2, 12, 1e5, 8000)),
        ("rope_backward", lambda x, y: (x, 3, 6, 10)),
    ],
)
def test_llamas_kernels_on_strided_inputs_far_from_zero(name, arguments):
    x, y = 100 * torch.randn(2, 24, 6, generator=torch.Generator().manual_seed(0)).mT
    found, expected = (getattr(module, name)(*arguments(x, y)) for module in (triton_kernels, llama))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize("name, recompute", [("untied", 0), ("untied", 2), ("llama3", 0), ("qwen2", 1), ("qwen3", 2)])
def test_a_llamas_gradient_and_greedy_tokens_are_those_of_transformers(name, recompute, gpu, llamas):
    source, expected = huggingface.Source(str(llamas / name)), torch.load(llamas / name / "answers.pt")
    model = build(source.config, f"--recompute {recompute}", "float32", gpu, Stored(source.open_weights()))
    ops = TRITON_LLAMA_OPS if name == "untied" else ["rmsnorm", "scaled_rope", "swiglu"]
    assert {model.k.chosen[op] for op in ops} == {"Triton"}
    assert worst_error(model, expected["float64"]) < 1e-5
    assert inference.next_tokens(model, BATCH[0, :5].tolist(), 5, temperature=0) == expected["greedy"][:5]


@interpreted
@pytest.mark.parametrize("version", ["plain", "fused", "Triton"])
@pytest.mark.parametrize("V", [slow(151936), 262144])
def test_the_classifier_on_the_largest_vocabulary(version, V):
    logits = 3 * torch.randn(2, V, generator=torch.Generator().manual_seed(0))
    targets, wide = torch.tensor([V - 1, 70000]), logits.double()
    logits[0, -1] = wide[0, -1] = 20
    expected = torch.nn.functional.cross_entropy(wide.requires_grad_(), targets, reduction="none")
    expected.sum().backward()
    losses, hits = twins.functions("classifier", version)["classifier"](logits, targets, V)
    assert losses.tolist() == pytest.approx(expected.tolist(), abs=1e-4) and hits.tolist() == [True, False]
    assert (logits - wide.grad).abs().max() < 1e-4


@interpreted
def test_the_classifier_on_ties_far_targets_and_strided_targets():
    logits = torch.zeros(3, 256)
    logits[0, 0] = 500
    losses, hits = triton_kernels.classifier(logits, torch.tensor([[1, 9], [0, 9], [130, 9]])[:, 0], 200)
    assert losses.tolist() == pytest.approx([500, 5.298317, 5.298317]) and hits.tolist() == [False, True, False]


@interpreted
def test_a_models_gradient(gpu):
    model, reference = pair(dtype="float32", device=gpu, scale=0.1)
    assert list(model.k.chosen.values()).count("Triton") == 4
    assert gradient_error(model, reference, random_batch(CONFIG, 3, 7)) < 1e-5


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize("dtype, tolerance, ops", [("float32", 1e-5, 4), ("bfloat16", 2e-2, 5)])
def test_a_model_trains_through_them_to_the_same_losses(
    dtype, tolerance, ops, gpu, tokens, tmp_path, monkeypatch, capsys
):
    options = (
        f"{tokens} --batch_size 2 --num_iterations 6 --learning_rate 0.02 --val_loss_every 0 --overfit_single_batch 1"
    )
    expected = train(f"{options} --kernels plain", tmp_path / "plain")
    monkeypatch.setattr(dist, "choose_device", lambda *_: gpu)
    assert train(f"{options} --dtype {dtype}", tmp_path / "triton") == pytest.approx(expected, abs=tolerance)
    assert expected[-1] < expected[0] - 1
    assert len(re.search(r"Triton: ([^;]*)", capsys.readouterr().out)[1].split(",")) == ops


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, versions",
    [
        ("", "Triton: layernorm, matmul, gelu, classifier, adamw; plain: head; cuDNN: attention"),
        (
            "--architecture llama --config NKV=1",
            "rmsnorm, rope, swiglu; plain: head; fused: norm, lookup; cuDNN: grouped_attention",
        ),
    ],
    ids=["gpt2", "llama"],
)
def test_the_whole_tuned_path_fine_tunes_validates_and_samples(
    shape, versions, gpu, shakespeare, tmp_path, monkeypatch, capsys
):
    options = f"--input_text {shakespeare} --batch_size 1 --sequence_length 128 --val_max_steps 1 --sample_tokens 5"
    shape += " --n_layer 1 --n_head 2 --n_embd 16"
    train(f"{options} {shape} --device cpu --num_iterations 30 --learning_rate 0.02", tmp_path / "base")
    options += f" --model {tmp_path / 'base'} --num_iterations 2 --learning_rate 0.01 --prompt ROMEO: --temperature 0"
    capsys.readouterr()
    train(f"{options} --device cpu --kernels plain", tmp_path / "plain")
    text = re.search("--- sample ---\n.*\n-----", capsys.readouterr().out, re.S)[0]
    gpu.cuda.capability = 9, 0
    monkeypatch.setattr(dist, "choose_device", lambda *_: gpu)
    train(options, tmp_path / "tuned")
    for key in "loss", "val_loss":
        assert metrics(tmp_path / "tuned", key) == pytest.approx(metrics(tmp_path / "plain", key), abs=2e-2)
    out = capsys.readouterr().out
    assert text in out and versions in out
    assert "Triton: matmul, classifier, adamw, rmsnorm" in out or "llama" not in shape
    assert gpu.cuda.plans == {(2, 2, 128, 128), (1, 2, 128, 128)}  # the start-up check's, and the run's


@interpreted
def test_an_edited_block_gets_no_triton_kernel(gpu, monkeypatch):
    edit(monkeypatch, train_gpt2, "block_backward", "    dgelu = ", "    dout = 1 * dout\n    dgelu = ")
    chosen = build(device=gpu).k.chosen
    assert {op for op in chosen if chosen[op] == "Triton"} == {"classifier", "adamw"}


@interpreted
@pytest.mark.parametrize("broken", [lambda x: 1 / 0, lambda x: x])
def test_one_that_fails_gives_way_to_the_pytorch_twin(broken, gpu, monkeypatch, capsys):
    monkeypatch.setattr(triton_kernels, "gelu_forward", broken)
    chosen = pair(dtype=None, device=gpu)[0].k.chosen
    assert (chosen["gelu"], chosen["layernorm"]) == ("fused", "Triton")
    assert "warning: not using the Triton gelu kernel" in capsys.readouterr().err


@interpreted
@pytest.mark.parametrize("name", ["rmsnorm_backward", slow("rope_backward"), slow("swiglu_forward")])
def test_so_does_one_of_llamas(name, gpu, monkeypatch, capsys):
    monkeypatch.setattr(triton_kernels, name, lambda x, *_: x)
    chosen, op = build(llama.Config(1, 2, 16, 50), device=gpu).k.chosen, name.split("_")[0]
    assert [other for other in TRITON_LLAMA_OPS if chosen[other] != "Triton"] == [op] and chosen[op] == "fused"
    assert f"warning: not using the Triton {op} kernel" in capsys.readouterr().err


@interpreted
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])  # the interpreter's bf16 products are wrong
@pytest.mark.parametrize("B, T, NH, hs", [(1, 1, 1, 8), (2, 65, 2, 40), (1, 131, 1, 64), (1, 64, 1, 128)])
def test_flash_attention_matches_kernels_py(B, T, NH, hs, dtype):
    torch.manual_seed(0)
    qkv, dout = torch.randn(3 * NH * hs, B * T).to(dtype).T, torch.randn(NH * hs, B * T).to(dtype).T  # both are strided

    def results(k):
        out, lse = k.attention_forward(qkv, B, NH)
        dq, dk, dv = k.attention_backward(dout, qkv, out, lse, B, NH).chunk(3, dim=1)
        return {"out": out, "lse": lse, "dv": dv} | (
            {"dq": dq, "dk": dk} if T > 1 else {}
        )  # or those are only rounding

    assert disagreement(results(triton_attention), results(kernels), TOLERANCE[dtype]) is None


@interpreted
def test_flash_attention_takes_scores_whose_exponentials_overflow():
    qkv = 10 * torch.randn(70, 3 * 16, generator=torch.Generator().manual_seed(0))
    found, expected = (dict(zip(("out", "lse"), k.attention_forward(qkv, 1, 1))) for k in (triton_attention, kernels))
    assert expected["lse"].exp().isinf().any() and disagreement(found, expected, TOLERANCE[torch.float32]) is None


@interpreted
def test_flash_attention_skips_the_tiles_of_the_future():
    """A tile that was only masked would spread a NaN, since 0 * NaN is NaN."""
    qkv, dout = torch.randn(128, 3 * 16), torch.randn(128, 16)
    out, lse = kernels.attention_forward(qkv, 1, 1)
    bad_end, bad_start = qkv.clone(), dout.clone()
    bad_end[64:], bad_start[:64] = torch.nan, torch.nan
    assert triton_attention.attention_forward(bad_end, 1, 1)[0][:64].isfinite().all()
    assert triton_attention.attention_backward(dout, bad_end, out, lse, 1, 1)[:64, :16].isfinite().all()  # dq
    assert triton_attention.attention_backward(bad_start, qkv, out, lse, 1, 1)[64:].isfinite().all()


def test_flash_attention_says_what_it_cannot_take(monkeypatch):
    with pytest.raises(ValueError, match="do not take float64"):
        triton_attention.attention_forward(torch.zeros(2, 24, dtype=torch.float64), 1, 1)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(ValueError, match="set TRITON_INTERPRET=1"):
        triton_attention.attention_forward(torch.zeros(2, 24), 1, 1)


@pytest.mark.slow
@interpreted
def test_the_lab_checks_flash_attention_in_the_interpreter_and_does_not_time_it(capsys, monkeypatch):
    argv = ["--device", "cpu", "--case", "tiny:1x8", "--rounds", "1", "--versions", "triton"]
    assert lab.run("attention", attention.VERSIONS, attention.timed, [*argv, "plain"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"right\. \[triton\].* Not timed", out) and "| plain |" in out and "| triton |" not in out
    assert lab.run("attention", attention.VERSIONS, attention.timed, [*argv, "--dtype", "bfloat16"]) == 0
    assert "not for this device. [triton]" in capsys.readouterr().out
    monkeypatch.setattr(lab, "AWKWARD", lab.AWKWARD[:1])
    assert lab.run("attention", [], attention.timed, [str(ROOT / "dev/triton_attention.py"), *argv[:-2]]) == 0
    out = capsys.readouterr().out
    assert "right. [triton_attention.py] Your file. Not timed" in out and "GFLOP/s" not in out


@interpreted
@pytest.mark.slow
def test_a_model_trains_with_flash_attention_as_its_file_of_kernels(tokens, tmp_path, capsys):
    options = f"{tokens} --batch_size 1 --num_iterations 3 --learning_rate 0.02 --val_loss_every 0"
    expected = train(f"{options} --kernels plain", tmp_path / "plain")
    found = train(f"{options} --kernels {ROOT / 'dev/triton_attention.py'}", tmp_path / "triton")
    assert found == pytest.approx(expected, abs=1e-5) and "triton_attention.py: attention" in capsys.readouterr().out


@pytest.mark.slow
def test_they_compile_without_spills_and_with_vector_loads():
    output = python("-m dev.triton_aot", TRITON_INTERPRET="0")
    launched = {name for name, kernel in vars(triton_kernels).items() if hasattr(kernel, "arg_names")}
    for name in launched - {"_load", "_gelu_gate"}:
        assert all(re.search(rf"{name} \| \d+ \| bf16 \| {sm} ", output) for sm in (80, 90)), name
    for name in "_attention_forward", "_attention_dq", "_attention_dk_dv":
        for sm, instruction in (80, "mma"), (90, "wgmma"):
            assert re.search(rf"{name} \| \d+ \| bf16 \| {sm} .* {instruction} \|", output), name


def test_a_block_takes_at_most_30_calls():
    counted = {name: traffic.count(bench.workload("d6:4x1024", "meta"), name) for name in ("auto", "fused", "plain")}
    assert 20 < counted["auto"].calls[1] <= 30
    assert counted["auto"].nbytes < counted["fused"].nbytes < counted["plain"].nbytes


def test_a_step_of_smollm2_takes_at_most_42_calls_a_block_and_85_gb():
    counted = traffic.count(bench.workload("smollm2:16x1024", "meta"), "auto")
    assert 30 < counted.calls[0] == counted.calls[1] <= 42 and 70e9 < counted.nbytes <= 85e9
