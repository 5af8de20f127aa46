"""A mask or weights on the targets, held to autograd."""

import pytest
import torch

import train_gpt2
from dist import UserError
from tests import fake_cuda
from tests.helpers import CONFIG, ROOT, build, on_ranks, pair, random_batch, tensors

IDS = random_batch(CONFIG, 4, 9)
MASK = torch.arange(9) >= torch.tensor([[9], [1], [8], [5]])  # 0, 8, 1 and 4 scored targets
WEIGHTS = torch.zeros(4, 9).masked_scatter(MASK, torch.tensor([3, -1, 0.5, -0.25, 2, -4, 1, 1, -2, 0.25, -1, 1.5, -1]))
ON_RANKS = f"""
import torch, dist
from train_gpt2 import Config, new_model, train_step

with dist.join("cpu", 60) as ranks:
    model = new_model({CONFIG!r}, ranks=ranks, dtype=torch.float64)
    batch = tuple(x.chunk(ranks.world)[ranks.rank] for x in torch.load("batch.pt"))
    found = [train_step(model, [batch], 1e-2) for _ in range(3)]
    if ranks.rank == 0:
        torch.save(found, "found.pt")
"""


def check_step(model, reference, rows_at_a_time, tolerance):
    batches = list(zip(IDS.split(rows_at_a_time), MASK.split(rows_at_a_time)))
    loss, _, norm = train_gpt2.train_step(model, batches, lr=0.0).tolist()
    reference.zero_grad()
    expected = reference(IDS[:, :-1], IDS[:, 1:].masked_fill(~MASK, -100))
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=tolerance)
    whole = torch.cat([p.grad.flatten() for p in reference.parameters()])
    assert norm == pytest.approx(whole.norm().item(), rel=tolerance)
    grads = tensors(model, "grad")
    for key, p in reference.by_llmc_name().items():
        assert (grads[key][: len(p)] / MASK.sum() - p.grad).norm() < tolerance * p.grad.norm(), key


@pytest.mark.parametrize("options", ["", "--kernels plain --loss_chunk 3", "--offload cpu --recompute 3"])
def test_the_loss_is_the_mean_over_the_scored_targets_of_all_micro_batches(options):
    model, reference = pair(options=options)
    for rows_at_a_time in 4, 1, 2:  # with 1, the first micro-batch has nothing to score
        check_step(model, reference, rows_at_a_time, 1e-10)


def test_in_float32_a_skipped_head_leaves_no_old_gradient():
    model, reference = pair(dtype="float32")
    for rows_at_a_time in 4, 1, 2:
        check_step(model, reference, rows_at_a_time, 1e-4)
    assert train_gpt2.train_step(model, [(IDS, MASK & False)], lr=0.0).tolist() == [0, 0, 0]


def test_on_a_stand_in_gpu():
    with fake_cuda.gpu() as gpu:
        check_step(*pair(dtype="bfloat16", device=gpu, scale=0.02), 1, 4e-2)


@pytest.mark.parametrize("mask", [MASK, WEIGHTS])
def test_a_step_reads_nothing_back(mask):
    with fake_cuda.gpu(where="meta") as gpu, fake_cuda.one_rank_of(2):
        numbers = train_gpt2.train_step(build(device=gpu), list(zip(IDS.split(1), mask.split(1))), 1e-4)
    assert numbers.is_meta and gpu.cuda.host_waits == 0


@pytest.mark.parametrize("mask", [MASK, WEIGHTS])
def test_only_scored_rows_reach_the_head(mask):
    model, rows = build(), []
    head, expected = model.k.head, train_gpt2.token_losses(model, IDS) * mask
    model.k = model.k.replace(head=lambda x, *rest: (rows.append(len(x)), head(x, *rest)))
    torch.testing.assert_close(train_gpt2.token_losses(model, (IDS, mask)), expected)
    assert rows == [13]


def test_a_step_with_nothing_to_score_changes_nothing():
    model = build()
    before = tensors(model, "weights")
    assert train_gpt2.train_step(model, [(IDS, MASK & False)], 1e-2).tolist() == [0, 0, 0]
    torch.testing.assert_close(tensors(model, "weights"), before, rtol=0, atol=0)


@pytest.mark.parametrize("mask", [MASK.long(), WEIGHTS[:, 0], torch.ones(4, 10, dtype=torch.bool), MASK.to("meta")])
def test_a_wrong_mask_is_refused(mask):
    with pytest.raises(UserError, match=r"give a bool or float tensor, \(B, T\), on the CPU"):
        train_gpt2.train_step(build(), [(IDS, mask)], 1e-2)


def check_weighted_step(model, reference, rows_at_a_time, tolerance):
    batches = list(zip(IDS.split(rows_at_a_time), WEIGHTS.split(rows_at_a_time)))
    loss, accuracy, norm = train_gpt2.train_step(model, batches, lr=0.0).tolist()
    reference.zero_grad()
    logits = reference.logits(IDS[:, :-1])
    expected = (WEIGHTS * torch.nn.functional.cross_entropy(logits.mT, IDS[:, 1:], reduction="none")).sum()
    expected.backward()
    grads = tensors(model, "grad")
    for key, p in reference.by_llmc_name().items():
        assert (grads[key][: len(p)] - p.grad).norm() < tolerance * p.grad.norm(), key
    whole = torch.cat([p.grad.flatten() for p in reference.parameters()])
    assert norm == pytest.approx(whole.norm().item() / 13, rel=tolerance)
    assert loss == pytest.approx(expected.item() / 13, abs=tolerance)
    assert accuracy == pytest.approx((logits.argmax(2) == IDS[:, 1:])[MASK].double().mean().item())


@pytest.mark.parametrize("options", ["", "--kernels plain --loss_chunk 3", "--offload cpu --recompute 3"])
def test_weights_that_sum_to_zero_give_the_gradient_of_the_weighted_sum(options):
    assert WEIGHTS.sum() == 0
    model, reference = pair(options=options)
    for rows_at_a_time in 4, 1, 2:
        check_weighted_step(model, reference, rows_at_a_time, 1e-10)


def test_weights_on_a_stand_in_gpu():
    with fake_cuda.gpu() as gpu:
        check_weighted_step(*pair(dtype="bfloat16", device=gpu, scale=0.02), 2, 4e-2)


def test_weights_of_0_and_1_are_a_mask():
    masks = MASK, MASK.float(), MASK.bfloat16(), MASK.double().requires_grad_()
    first, *others = (train_gpt2.train_step(build(), [(IDS, mask)], 1e-2) for mask in masks)
    assert all(x.equal(first) and not x.requires_grad for x in others)
    assert train_gpt2.train_step(build(), [[IDS, MASK]], 1e-2).equal(first), "a DataLoader gives a list for a pair"


def test_a_weight_that_is_not_finite_skips_the_update():
    model = build()
    before = tensors(model, "weights")
    assert train_gpt2.train_step(model, [(IDS, WEIGHTS / MASK)], 1e-2)[2].isnan()
    torch.testing.assert_close(tensors(model, "weights"), before, rtol=0, atol=0)


def test_weights_give_one_result_on_any_number_of_ranks(tmp_path):
    torch.save((IDS, WEIGHTS), tmp_path / "batch.pt")
    (tmp_path / "steps.py").write_text(ON_RANKS)
    model = train_gpt2.new_model(CONFIG, dtype=torch.float64)
    expected = [train_gpt2.train_step(model, [(IDS, WEIGHTS)], 1e-2) for _ in range(3)]
    on_ranks(4, "steps.py", cwd=tmp_path, PYTHONPATH=str(ROOT))  # the first rank has only weights of 0
    torch.testing.assert_close(torch.load(tmp_path / "found.pt"), expected, rtol=1e-9, atol=1e-12)
