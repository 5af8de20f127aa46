"""A mask on the targets, held to autograd with ignored labels."""

import pytest
import torch

import train_gpt2
from dist import UserError
from tests import fake_cuda
from tests.helpers import CONFIG, build, pair, random_batch, tensors

IDS = random_batch(CONFIG, 4, 9)
MASK = torch.arange(9) >= torch.tensor([[9], [1], [8], [5]])  # 0, 8, 1 and 4 scored targets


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


def test_a_step_reads_nothing_back():
    with fake_cuda.gpu(where="meta") as gpu, fake_cuda.one_rank_of(2):
        numbers = train_gpt2.train_step(build(device=gpu), list(zip(IDS.split(1), MASK.split(1))), 1e-4)
    assert numbers.is_meta and gpu.cuda.host_waits == 0


def test_only_scored_rows_reach_the_head():
    model, rows = build(), []
    head, expected = model.k.head, train_gpt2.token_losses(model, IDS) * MASK
    model.k = model.k.replace(head=lambda x, *rest: (rows.append(len(x)), head(x, *rest)))
    torch.testing.assert_close(train_gpt2.token_losses(model, (IDS, MASK)), expected)
    assert rows == [13]


def test_a_step_with_nothing_to_score_changes_nothing():
    model = build()
    before = tensors(model, "weights")
    assert train_gpt2.train_step(model, [(IDS, MASK & False)], 1e-2).tolist() == [0, 0, 0]
    torch.testing.assert_close(tensors(model, "weights"), before, rtol=0, atol=0)


@pytest.mark.parametrize("mask", [MASK.long(), torch.ones(4, 10, dtype=torch.bool), MASK.to("meta")])
def test_a_wrong_mask_is_refused(mask):
    with pytest.raises(UserError, match=r"give bool \(B, T\) on the CPU"):
        train_gpt2.train_step(build(), [(IDS, mask)], 1e-2)
