"""What only a real GPU can show."""

from contextlib import contextmanager

import pytest
import torch

import dist
import llmpy
import train_gpt2
from dev.contenders import text_like
from kernels import Kernels
from llmpy import inference
from llmpy.architectures import llama, llama_variants
from llmpy.twins.cases import TOLERANCE, Case, disagreement
from tests.helpers import build, gradient_error, metrics, pair, python, random_batch, tensors, train
from train_gpt2 import Config

pytestmark = pytest.mark.gpu
CONFIG = Config(2, 2, 128, 1000, 128)
QWEN = llama_variants.Config(2, 4, 256, 151936, NKV=2, model_type="qwen3", hs=128, rope_scaling=(8, 1, 4, 64))


@pytest.fixture(autouse=True)
def no_twin_falls_back(capsys):
    """A twin that fails on this card is replaced by a slower one, with which the test would still pass."""
    yield
    assert "not using" not in capsys.readouterr().err


@contextmanager
def syncs_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), (None, 4e-2)])
def test_gradients(kernels, dtype, tolerance):
    options = f"--kernels {kernels} --tensorcores 0 --loss_chunk 100 --sequence_length 128"
    model, reference = pair(CONFIG, options, dtype, dist.choose_device("cuda"), scale=0.02)
    for T in 77, 128:  # where there is cuDNN, only the second goes to it
        assert gradient_error(model, reference, random_batch(CONFIG, 3, T)) < tolerance


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), (None, 4e-2)])
@pytest.mark.parametrize("config", [llama.Config(2, 4, 256, 1000, NKV=2, tied=False), QWEN], ids=["llama", "qwen3"])
def test_llamas_gradients_are_the_cpus(config, dtype, tolerance):
    options = "--tensorcores 0 --sequence_length 128"
    models = build(config, options, dtype, dist.choose_device("cuda")), build(config, "--kernels plain")
    for T in 77, 128:  # where there is cuDNN, only the second goes to it
        for model in models:
            model.store.zero_gradients()
            train_gpt2.forward_backward(model, random_batch(config, 3, T))
        found, expected = (tensors(model, "grad") for model in models)
        assert max((found[key] - x).norm() / x.norm() for key, x in expected.items()) < tolerance


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-3), (None, 4e-2)])
@pytest.mark.parametrize("rows", [[1], [1, 2, 4]])
def test_llamas_kv_cache_gives_the_cpus_logits(rows, dtype, tolerance, monkeypatch):
    config, logits = llama.Config(2, 4, 256, 1000, NKV=2), []
    monkeypatch.setattr(inference.Sampling, "pick", lambda _self, row, text, _: logits.append(row) or len(text))
    for model in build(config, "--tensorcores 0", dtype, dist.choose_device("cuda")), build(config, "--kernels plain"):
        inference.sample(model, [inference.Request([4, 5, 6] * n, 20 // n) for n in rows])
    found, expected = torch.stack(logits).chunk(2)
    assert (found - expected).abs().max() < tolerance * expected.abs().max()


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-3), (None, 4e-2)])
def test_lora_with_weights_on_the_targets_has_the_cpus_gradients_and_never_syncs(dtype, tolerance):
    config, weights = llama.Config(2, 4, 256, 1000, NKV=2), torch.linspace(-1, 2, 231).view(3, 77)
    models = build(config, "--lora 8 --tensorcores 0", dtype, dist.choose_device("cuda")), build(config, "--lora 8")
    for model in models:
        train_gpt2.train_step(model, [random_batch(config, 3, 77)], 0.0)
        for l in range(config.L):
            model.store.fetch(l, "forward").weights.add_(1 / 64)  # while `up` is zero, `down` has no gradient
        with syncs_forbidden():
            train_gpt2.train_step(model, [(random_batch(config, 3, 77), weights)], 0.0)
    found, expected = (torch.cat([x.flatten() for x in tensors(model, "grad").values()]) for model in models)
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("config", [llama.Config(2, 4, 256, 1000, NKV=2), QWEN], ids=["llama", "qwen3"])
def test_a_llama_step_never_syncs(config):
    model = build(config, "--sequence_length 128", device=dist.choose_device("cuda"))
    train_gpt2.train_step(model, [random_batch(config, 2, 128)], 1e-3)
    with syncs_forbidden():
        numbers = train_gpt2.train_step(model, [random_batch(config, 2, 64)], 1e-3)  # a new length needs new tables
    assert numbers.isfinite().all()


def test_a_masked_step_is_the_cpus_and_never_syncs():
    models = build(CONFIG, "--sequence_length 128", device=dist.choose_device("cuda")), build(CONFIG, "--kernels plain")
    batches = [(random_batch(CONFIG, 3, T), (torch.arange(T) >= 50).repeat(3, 1)) for T in (9, 77, 128)]
    train_gpt2.train_step(models[0], batches, 0.0)  # compiles the kernels
    with syncs_forbidden():
        found, expected = (train_gpt2.train_step(model, batches, 0.0) for model in models)
    torch.testing.assert_close(found.cpu(), expected, rtol=4e-2, atol=1e-2)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-3), (None, 4e-2)])
@pytest.mark.parametrize("T", [77, 128])
def test_each_operators_lse_is_that_of_kernels_py(T, dtype, tolerance):
    ours, _ = pair(CONFIG, "--sequence_length 128", dtype, dist.choose_device("cuda"), scale=0.02)
    plain, _ = pair(CONFIG, "--kernels plain", scale=0.02)
    found, expected = (llmpy.activations(model, random_batch(CONFIG, 3, T - 1), 1).lse for model in (ours, plain))
    torch.testing.assert_close(found.cpu().double(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("V, B", [(128, 2), (128, 64), (50304, 64)])  # PyTorch has another algorithm for each
def test_a_fixed_order_repeats_its_bits_and_never_syncs(kernels, V, B):
    device = dist.choose_device("cuda")
    k = build(CONFIG, f"--kernels {kernels}", device=device).k
    tokens, dout = text_like(B, 128, V=V).to(device.where), torch.randn(B * 128, 128, device=device.where)
    dwtes, dwpe = dout.new_zeros(4, V, 128), dout.new_zeros(128, 128)
    with syncs_forbidden(), dist.fixed_order():
        for dwte in dwtes:
            k.encoder_backward(dout, tokens, dwte, dwpe)
    assert dwtes[0].any() and all(dwte.equal(dwtes[0]) for dwte in dwtes)


@pytest.mark.parametrize("kernels", ["auto", "plain", "auto --optimizer muon", "plain --optimizer muon"])
def test_a_step_never_syncs(kernels):
    model, _ = pair(CONFIG, f"--kernels {kernels} --sequence_length 128", None, dist.choose_device("cuda"), scale=0.02)
    batches = [random_batch(CONFIG, 2, 128), random_batch(CONFIG, 2, 128).cuda()]
    train_gpt2.train_step(model, batches, 1e-3)
    with syncs_forbidden():
        numbers = train_gpt2.train_step(model, batches, 1e-3)
    assert numbers.isfinite().all()


@pytest.mark.parametrize("options", ["", "--zero_stage 1", "--overlap 0", "--optimizer muon --zero_stage 1"])
def test_nccl_on_every_gpu_gives_the_cpus_losses(options, tokens, tmp_path):
    world = torch.cuda.device_count()
    common = f"{tokens} --num_iterations 8 --batch_size 2 --total_batch_size {32 * world}"
    common += " --optimizer muon" * ("muon" in options)
    expected = train(common, tmp_path / "cpu")
    launch = f"-m torch.distributed.run --standalone --nproc-per-node {world} train_gpt2.py {common} {options}"
    output = python(f"{launch} --device cuda --dtype float32 --tensorcores 0 --output_dir {tmp_path / 'gpu'}")
    assert "NCCL" in output and "not using" not in output
    assert metrics(tmp_path / "gpu") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("tier", ["cpu", "disk"])
def test_offload_gives_the_resident_losses(tier, tokens, tmp_path):
    options = f"{tokens} --device cuda --dtype float32 --tensorcores 0 --n_layer 6 --n_embd 512 --num_iterations 6"
    expected = train(options, tmp_path / "resident")
    assert train(f"{options} --offload {tier}", tmp_path / tier) == pytest.approx(expected, abs=1e-4)


def test_the_labs_flash_attention_does_not_round_to_tf32():
    device = dist.choose_device("cuda")
    if not device.triton:
        pytest.skip("needs Triton")
    from dev import triton_attention

    found = Case(CONFIG, 2, 77, torch.float32, device.where).run("attention", triton_attention)
    expected = Case(CONFIG, 2, 77, torch.float64, torch.device("cpu")).run("attention", Kernels())
    assert disagreement(found, expected, TOLERANCE[torch.float32], same_dtype=False) is None


def test_the_classifier_past_two_to_the_31_logits():
    if torch.cuda.mem_get_info()[0] < 6e9:
        pytest.skip("needs 6 GB")
    model = build(Config(1, 1, 64), device=dist.choose_device("cuda"))
    if model.k.chosen["classifier"] != "Triton":
        pytest.skip("needs Triton")
    logits = torch.zeros(43 * 1024, 50304, dtype=torch.bfloat16, device="cuda")
    logits[-1, 7] = 30
    losses, hits = model.k.classifier(logits, torch.full((len(logits),), 7, device="cuda"), 50257)
    assert losses[[0, -1]].tolist() == pytest.approx([10.8249, 0], abs=1e-3) and hits.sum() == 1 and hits[-1]
