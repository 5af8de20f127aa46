"""The real CUDA branch of the step, as one of two ranks, under the happens-before checker."""

import re
import tempfile
from functools import cache, partial

import pytest

import profile_utils
import train_gpt2
from llmpy import checkpoints
from llmpy.settings import PRESETS
from tests import fake_cuda
from tests.helpers import ROOT, build, random_batch
from tests.races import watched_gpu
from train_gpt2 import Config

CONFIG = Config(L=5, NH=2, C=16, V=100, maxT=16)
SPLIT, WHOLE = 1, 24  # micro-batch sizes on either side of the point where splitting the embedding stops paying
CASES = [(options, B) for options in ("", "--zero_stage 1") for B in (SPLIT, WHOLE)]
CASES += [("--overlap 0", SPLIT), ("--overlap 0 --zero_stage 1", SPLIT)]
CASES += [
    (f"--offload {tier} --offload_dir {tempfile.gettempdir()} {options}", SPLIT)
    for tier in ("cpu", "disk")
    for options in ("", "--zero_stage 1 --recompute 3", "--overlap 0 --dtype float32 --offload_slots 3")
]


@pytest.fixture(autouse=True)
def two_ranks():
    with fake_cuda.one_rank_of(2, rank=1):
        yield


@cache
def watch(options, B, without=None):
    with watched_gpu(without) as (gpu, checker):
        model = build(CONFIG, options, device=gpu)
        metrics, batches = profile_utils.Metrics(model.clock), [random_batch(CONFIG, B, 16)] * 2
        with checker:
            model.store.load(master=partial(train_gpt2.initialize, CONFIG, 0))
            for step in 1, 2:
                model.clock.start()
                host_waits = gpu.cuda.host_waits
                metrics.push(step, 0.1, train_gpt2.train_step(model, batches, 1e-3), model.ranks.vote(False))
                assert gpu.cuda.host_waits == host_waits or "disk" in options, "the host waited during a step"
                try:
                    metrics.read()
                except fake_cuda.NotReady:
                    assert without
            train_gpt2.token_losses(model, batches[0])
            for l in range(CONFIG.L + 1):
                checkpoints.whole_chunk(model, l, "master", "m", "v")
            model.store.load(master=partial(train_gpt2.initialize, CONFIG, 0))  # leaves copies in flight
            model.store.close()
        del model, metrics  # freeing the buffers is the last thing that could race
    return checker


@pytest.mark.parametrize("options, B", CASES)
def test_no_race(options, B):
    checker = watch(options, B)
    assert checker.races == set()
    reduction = "c10d::_reduce_scatter_base_" if "zero" in options else "c10d::allreduce_"
    assert checker.streams[reduction] - {checker.cuda.main}, "nothing was reduced on a side stream"
    if "zero" not in options:
        assert bool(checker.streams["c10d::_allgather_base_"]) == (B == SPLIT and "overlap" not in options)


def test_every_wait_is_needed():
    cases = {}
    for case in CASES:
        for site in watch(*case).cuda.waits:
            cases.setdefault(site, []).append(case)
    assert [site for site in cases if not any(watch(*case, site).races for case in cases[site])] == []

    written = {
        f"{path.name}:{number}"
        for path in [*ROOT.glob("*.py"), *ROOT.glob("llmpy/*.py")]
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
        if re.search(r"\.(wait_stream|wait_event|synchronize)\(", line)
    }
    assert written == {site.split(" < ")[0] for site in cases}, "a wait in the source was never tried"


def test_chunks_leave_during_the_last_backward_pass_and_the_main_stream_waits_once():
    with fake_cuda.gpu() as gpu:
        model, order = build(CONFIG, device=gpu), []

        def noting(name, function):
            return lambda *args, **kwargs: (order.append(name), function(*args, **kwargs))[1]

        model.k = model.k.replace(gelu_backward=noting("block", model.k.gelu_backward))
        model.ranks.reduce = noting("reduce", model.ranks.reduce)
        gpu.cuda.main.wait_stream = noting("wait", gpu.cuda.main.wait_stream)
        for B, last_pass in (
            (WHOLE, ["block", "reduce"] * 5 + ["reduce"]),
            (SPLIT, ["reduce"] + ["block", "reduce"] * 5),
        ):
            order.clear()
            train_gpt2.train_step(model, [random_batch(CONFIG, B, 16)] * 2, 1e-3)
            assert order == ["block"] * 5 + last_pass + ["wait"]


@pytest.mark.parametrize("options", ["", "--zero_stage 1"])
def test_a_d48_step_on_two_ranks_reads_nothing_back(options):
    config = Config(*PRESETS["d48"])
    with fake_cuda.gpu(where="meta") as gpu:
        assert train_gpt2.train_step(build(config, options, device=gpu), [random_batch(config, 2, 1024)], 1e-4).is_meta
