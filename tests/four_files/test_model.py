"""The whole model and the step, against the autograd oracle."""

import math
import re

import pytest
import torch

import train_gpt2
from dev import oracle
from llmpy.settings import PRESETS
from tests.helpers import CONFIG, ROOT, gradient_error, pair, random_batch, tensors
from train_gpt2 import Config


@pytest.mark.parametrize("kernels", ["plain", "auto"])
@pytest.mark.parametrize("B, T", [(1, 1), (1, 12), (3, 1), (3, 7)])
def test_every_gradient(kernels, B, T):
    model, reference = pair(options=f"--kernels {kernels}")
    assert gradient_error(model, reference, random_batch(CONFIG, B, T)) < 1e-10
    assert gradient_error(model, reference, random_batch(CONFIG, B, T) % 2) < 1e-10  # repeated tokens


@pytest.mark.parametrize("options", [f"--loss_chunk {n}" for n in (0, 1, 5, 7, 21, 1000)] + ["--flash 0"])
def test_any_loss_chunk_gives_the_same_gradient(options):
    assert gradient_error(*pair(options=options), random_batch(CONFIG, 3, 7)) < 1e-10


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-5), ("float16", 5e-3), ("bfloat16", 4e-2)])
@pytest.mark.parametrize("kernels", ["plain", "auto"])
def test_low_precision(dtype, tolerance, kernels):
    model, reference = pair(options=f"--kernels {kernels}", dtype=dtype, scale=0.1)
    assert gradient_error(model, reference, random_batch(CONFIG, 3, 7)) < tolerance
    chunk = model.store.fetch(CONFIG.L, "update")
    assert chunk.weights.dtype == getattr(torch, dtype) and chunk.grad.dtype == chunk.master.dtype == torch.float32


def test_the_loss_uses_one_buffer_of_chunk_size():
    model, seen = pair(options="--loss_chunk 8")[0], []
    classifier = model.k.classifier

    def spy(logits, targets, V):
        seen.append((len(logits), logits.data_ptr(), logits.untyped_storage().nbytes()))
        return classifier(logits, targets, V)

    model.k = model.k.replace(classifier=spy)
    train_gpt2.forward_backward(model, random_batch(CONFIG, 3, 7))
    assert seen == [(rows, seen[0][1], 8 * CONFIG.Vp * 8) for rows in (8, 8, 5)]


@pytest.mark.parametrize("kernels", ["plain", "auto"])
@pytest.mark.parametrize("clip", [0.0, 0.5])
def test_steps_with_accumulation_clipping_and_decay(kernels, clip):
    model, reference = pair(options=f"--kernels {kernels}")
    optimizer = oracle.adamw(reference, 0.01, 0.2)
    for step in range(4):
        batch = random_batch(CONFIG, 6, 9, step)
        x, y = batch[:, :-1], batch[:, 1:]
        optimizer.zero_grad()
        accuracy, loss = (reference.logits(x).argmax(2) == y).double().mean(), reference(x, y)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), clip or math.inf)
        optimizer.step()
        assert norm > clip
        ours = train_gpt2.train_step(model, list(batch.split(2)), 0.01, 0.2, clip)
        assert ours.tolist() == pytest.approx([loss.item(), accuracy.item(), norm.item()], rel=1e-6)
    weights = tensors(model, "weights")
    for key, p in reference.by_llmc_name().items():
        torch.testing.assert_close(weights[key][: len(p)], p.detach(), rtol=0, atol=1e-6)
    assert not weights[CONFIG.L, "wte"][CONFIG.V :].any()


@pytest.mark.parametrize("kernels", ["plain", "auto"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_step_leaves_no_trace(kernels, poison):
    (model, _), (clean, _) = (pair(options=f"--kernels {kernels}", dtype="float32") for _ in range(2))
    good, batches = model.k, [random_batch(CONFIG, 2, 5)]
    for _ in range(2):  # before the first update, and between two
        model.k = good.replace(gelu_backward=lambda dout, x, db: dout * poison)
        assert not train_gpt2.train_step(model, batches, 0.01, 0.1)[2].isfinite()
        model.k = good
        assert torch.equal(*(train_gpt2.train_step(m, batches, 0.01, 0.1) for m in (model, clean)))
    torch.testing.assert_close(tensors(model, "weights"), tensors(clean, "weights"), rtol=0, atol=0)


def test_initial_values():
    config = Config(8, 2, 64, 1000)
    model = train_gpt2.new_model(config, seed=1)
    w = tensors(model, "weights")
    for key, std in [((0, "qkvw"), 0.02), ((3, "fcprojw"), 0.005), ((3, "attprojw"), 0.005), ((8, "wpe"), 0.02)]:
        assert w[key].std().item() == pytest.approx(std, rel=0.05)
    assert (w[1, "ln1w"] == 1).all() and not w[1, "fcb"].any() and not w[8, "wte"][1000:].any()
    assert not torch.equal(w[0, "fcw"], w[1, "fcw"])
    loss = train_gpt2.token_losses(model, random_batch(config, 4, 64)).mean()
    assert loss.item() == pytest.approx(math.log(1000), abs=0.05)


def test_d12_has_the_published_size():
    tables = train_gpt2.parameter_shapes(Config(*PRESETS["d12"]))
    assert sum(math.prod(shape) for table in tables for shape in table.values()) == 124_475_904


def test_schedule():
    assert [train_gpt2.learning_rate(s, 1, 2, 6, 0.2) for s in (0, 1, 2, 4)] == pytest.approx([0.5, 1, 1, 0.6])
    assert [train_gpt2.learning_rate(s, 1, 2, 2, 0) for s in (0, 1)] == [0.5, 1]  # warm-up is the whole run
    assert train_gpt2.learning_rate(0, 1, 0, 1, 0) == 1


def test_the_product_uses_no_autograd():
    for path in [*ROOT.glob("*.py"), *ROOT.glob("llmpy/**/*.py")]:
        code = path.read_text(encoding="utf-8")
        assert not re.search(r"torch\.(optim|autograd)|nn\.Module|\.backward\(\)|requires_grad", code), path
        if path.name != "dist.py":
            assert "import torch.distributed" not in code, path
