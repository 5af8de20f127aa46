"""Real jobs of several processes over gloo, on loopback."""

import pytest
import torch

import dist
from dist import UserError
from llmpy.console import explained
from tests.helpers import (
    SMALL,
    assert_same_run,
    bare_ranks,
    finish,
    free_port,
    job,
    metrics,
    patterned,
    slow,
    start,
    train,
    write_shard,
)

TORCHRUN = "-m torch.distributed.run"
STEP = "--num_iterations 6 --grad_clip 0.1 --learning_rate 0.01 --val_loss_every 3 --val_max_steps 100"


@pytest.mark.parametrize("world, scenario", [slow(1, "none"), (2, "none"), slow(3, "none"), slow(3, "cuda")])
def test_every_layout_gives_the_one_rank_run(world, scenario, tokens, tmp_path):
    runs = {}
    for rows, sizes in (6, (1, 6 // world)), (576, (576 // world,)):  # 576: too many to split the embedding
        common = f"{tokens} {STEP} --dtype float32 --total_batch_size {8 * rows}"
        common += f" --input_bin {write_shard(tmp_path / 'long.bin', patterned(9000))}"
        train(f"{common} --batch_size {rows}", tmp_path / str(rows))
        assert min(metrics(tmp_path / str(rows), "grad_norm")) > 0.1  # clipping is at work
        for B, overlap, zero in [(B, overlap, zero) for B in sizes for overlap in (0, 1) for zero in (0, 1)]:
            folder = tmp_path / f"{rows}-{B}-{overlap}-{zero}"
            runs[folder] = f"{common} --batch_size {B} --overlap {overlap} --zero_stage {zero} --output_dir {folder}"
    output = job(world, scenario, *runs.values())
    assert output.count(f"{world} rank{'s' * (world > 1)} over ") == len(runs)
    for folder in runs:
        assert_same_run(folder, tmp_path / folder.name.split("-")[0])


@pytest.mark.slow
def test_zero_with_bf16_weights(tokens, tmp_path):
    common = f"{tokens} {STEP} --dtype bfloat16 --batch_size 2"
    job(3, "cuda", *(f"{common} --zero_stage {zero} --output_dir {tmp_path / str(zero)}" for zero in (0, 1)))
    assert metrics(tmp_path / "1") == pytest.approx(metrics(tmp_path / "0"), abs=1e-3)


@pytest.mark.slow
def test_two_nodes(tokens, tmp_path):
    common = f"{tokens} {STEP} --total_batch_size 48 --batch_size 3"
    train(common, tmp_path / "one")
    launch = f"{TORCHRUN} --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    options = f"{common} --zero_stage 1 --output_dir {tmp_path / 'two'}"
    nodes = [start(f"{launch} --node-rank {node} train_gpt2.py {options}") for node in (0, 1)]
    first, second = map(finish, nodes)
    assert "2 ranks over gloo" in first and "| loss" not in second
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_a_non_finite_gradient_on_one_rank_makes_all_skip(tokens, tmp_path):
    job(2, "poison", f"{tokens} {STEP} --zero_stage 1 --output_dir {tmp_path / 'run'}")
    assert [norm is None for norm in metrics(tmp_path / "run", "grad_norm")] == [i == 2 for i in range(6)]


@pytest.mark.parametrize("how", ["SIGKILL", slow("SIGSTOP")])
def test_a_dead_or_frozen_rank_ends_the_job(how, tokens):
    survivor, victim = bare_ranks(how, f"{tokens} {STEP} --timeout 10")
    try:
        output = finish(survivor, status=1, timeout=90)
    finally:
        victim.kill()
        victim.communicate()
    assert "step 2/6" in output and "lost contact with another rank" in output and "Traceback" not in output


def test_gloos_other_word_for_a_timeout_is_explained_too():
    """Of two collectives that wait for a frozen rank, the second to notice says this."""
    with pytest.raises(UserError, match="lost contact with another rank"), explained():
        raise RuntimeError("Application timeout caused pair closure")


@pytest.mark.parametrize(
    "content, message", [(None, "1.bin matches no file"), slow(patterned(900, 1), "training data")]
)
def test_a_bad_file_on_one_rank_ends_all(content, message, tmp_path):
    write_shard(tmp_path / "0.bin", patterned(900))
    if content is not None:
        write_shard(tmp_path / "1.bin", content)
    for rank in bare_ranks("none", f"{SMALL} --input_bin {tmp_path}/{{rank}}.bin"):
        output = finish(rank, status=1)
        assert message in output and "Traceback" not in output


@pytest.mark.slow
def test_slow_tokenizing_happens_once_and_outlasts_the_timeout(tmp_path):
    (tmp_path / "my.txt").write_text("some words " * 500)
    output = job(2, "slow", f"{SMALL} --input_text {tmp_path / 'my.txt'} --num_iterations 2 --timeout 5")
    assert output.count("tokenizing slowly") == 1 and "step 2/2" in output


def test_local_rank_picks_the_gpu(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert dist.choose_device("cuda", 1, 2).where == chosen[0] == torch.device("cuda:1")
    with pytest.raises(UserError, match="3 ranks on a node with 2 GPU.*--nproc-per-node 2.*--device cpu"):
        dist.choose_device("cuda", 0, 3)
