"""The real CUDA branch of the step, as one of two ranks, under the happens-before checker."""

import re
import tempfile

import pytest

import train_gpt2
from llmpy.settings import PRESETS
from tests import fake_cuda
from tests.helpers import ROOT, build, random_batch
from tests.races import DEEP, SPLIT, WHOLE, watch
from train_gpt2 import Config

CASES = [(options, B) for options in ("", "--zero_stage 1") for B in (SPLIT, WHOLE)]
CASES += [("--overlap 0", SPLIT), ("--overlap 0 --zero_stage 1", SPLIT)]
CASES += [("--lora 4", WHOLE), ("--lora 4 --zero_stage 1", SPLIT)]
CASES += [
    (f"--offload {tier} --offload_dir {tempfile.gettempdir()} {options}", SPLIT)
    for tier in ("cpu", "disk")
    for options in ("", "--zero_stage 1 --recompute 3", "--overlap 0 --dtype float32 --offload_slots 3")
]


@pytest.fixture(autouse=True)
def two_ranks():
    with fake_cuda.one_rank_of(2, rank=1):
        yield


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
        for path in [*ROOT.glob("*.py"), *ROOT.glob("llmpy/**/*.py")]
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
        if re.search(r"\.(wait_stream|wait_event|synchronize)\(", line)
    }
    assert written == {site.split(" < ")[0] for site in cases}, "a wait in the source was never tried"


def test_chunks_leave_during_the_last_backward_pass_and_the_main_stream_waits_once():
    with fake_cuda.gpu() as gpu:
        model, order = build(DEEP, device=gpu), []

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
            train_gpt2.train_step(model, [random_batch(DEEP, B, 16)] * 2, 1e-3)
            assert order == ["block"] * 5 + last_pass + ["wait"]


@pytest.mark.parametrize("options", ["", "--zero_stage 1"])
def test_a_d48_step_on_two_ranks_reads_nothing_back(options):
    config = Config(*PRESETS["d48"])
    with fake_cuda.gpu(where="meta") as gpu:
        assert train_gpt2.train_step(build(config, options, device=gpu), [random_batch(config, 2, 1024)], 1e-4).is_meta
