"""Each kernel's bytes and FLOPs, held to counts of what really runs, and the profile's table of speeds."""

import re
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import kernels
import train_gpt2
from dev import lab, probe, traffic
from llmpy import machine
from llmpy.architectures import functions_of, llama, op_of
from llmpy.report import Limits, Work, least_work
from llmpy.twins.cases import Case
from tests.editing import edit
from tests.helpers import metrics, train

LLAMA = llama.Config(1, 8, 512, 1024, NKV=2)
ROW = r"^  (\w+) +([\d.]+) ms .* calls +([\d.,]+) GB/s +([\d.,]+) GFLOP/s +(\d+)% of the (\w+) limit$"


def calls_of(op, dtype=torch.float32):
    """Each (name, args, kwargs) of the check at start-up, on tensors that have no values."""
    found = []

    def note(name, function, /, *args, **kwargs):
        found.append((name, args, kwargs))
        return function(*args, **kwargs)

    Case(LLAMA, 4, 64, dtype, torch.device("meta")).run(op, probe.watched(lab.plain_kernels(), note))
    return [call for call in found if op_of(call[0]) == op]


class CountingArithmetic(TorchDispatchMode):
    """One operation for each value of an operator's largest tensor."""

    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        arithmetic = "add sub rsub mul div pow exp tanh sigmoid sqrt rsqrt mean sum max index_add"
        if func.overloadpacket.__name__.rstrip("_") in arithmetic.split():
            self.flops += max(x.numel() for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor))
        return result


@pytest.mark.parametrize("op", ["layernorm", "gelu", "classifier", "norm", "rmsnorm", "rope", "swiglu", "lookup"])
def test_flops_are_those_of_the_plain_kernels(op):
    for name, args, kwargs in calls_of(op):
        with CountingArithmetic() as counted:
            getattr(lab.plain_kernels(), name)(*args, **kwargs)
        assert least_work(name, *args, **kwargs).flops == pytest.approx(counted.flops, rel=0.03), name


@pytest.mark.parametrize("op, share", [("matmul", 1), ("attention", 1 / 2), ("grouped_attention", 1 / 2)])
def test_so_are_those_of_the_products_apart_from_the_masked_half(op, share):
    for name, args, kwargs in calls_of(op, torch.bfloat16):  # in which no product is made in place, unseen
        with FlopCounterMode(display=False) as counter:
            getattr(lab.plain_kernels(), name)(*args, **kwargs)
        assert least_work(name, *args, **kwargs).flops == share * counter.get_total_flops(), name


@pytest.mark.parametrize("op", ["layernorm", "gelu", "classifier", "adamw", "rmsnorm", "rope", "swiglu"])
def test_bytes_are_those_of_the_triton_kernels_which_make_one_pass(op):
    triton_kernels = pytest.importorskip("llmpy.twins.triton_kernels")
    for name, args, kwargs in calls_of(op, torch.bfloat16):
        counted = traffic.Counting()
        with mock.patch.object(triton_kernels, "_launch", counted.launch):
            getattr(triton_kernels, name)(*args, **kwargs)
        tables = 2 * 64 * 32 * 4 if op == "rope" else 0
        assert least_work(name, *args, **kwargs).nbytes == pytest.approx(counted.nbytes - tables, rel=0.02), name


def test_every_kernel_has_a_formula():
    calls = [call for op in lab.OPS for call in calls_of(op)]
    assert {name for name, args, kwargs in calls if least_work(name, *args, **kwargs).nbytes} == {
        *functions_of(lab.plain_kernels())
    }


def test_only_the_rows_that_are_used_count_and_keywords_are_understood():
    tokens, wte = torch.zeros(2, 5, dtype=torch.int64), torch.zeros(1000, 8)
    assert least_work("lookup_forward", wte=wte, tokens=tokens) == Work(flops=0, nbytes=2 * 10 * 8 * 4)
    assert least_work("encoder_forward", tokens, wte, wte) == Work(flops=80, nbytes=(2 * 10 + 5) * 8 * 4)


def test_the_limit_is_the_one_that_would_take_longer():
    limits = Limits(flops=100, nbytes=10)
    assert limits.nearest(Work(flops=100, nbytes=20), seconds=8) == ("memory", 0.25)
    assert limits.nearest(Work(flops=400, nbytes=20), seconds=8) == ("arithmetic", 0.5)


@pytest.fixture
def profile(tokens, tmp_path, monkeypatch, capsys):
    """Runs a profile on a slow machine, where the rates have digits to compare. Returns the table."""
    monkeypatch.setattr(machine, "matmul_ceiling", lambda *_, **__: 4e9)
    monkeypatch.setattr(machine, "copy_ceiling", lambda _: 1e9)

    def run(options=""):
        options += " --n_embd 128 --sequence_length 32 --num_iterations 3 --profile_steps 2:3"
        train(f"{tokens} {options}", tmp_path / "run")
        out = capsys.readouterr().out
        return out[out.index("time by kernel") : out.index("in a matmul\n")]

    return run


@pytest.mark.parametrize("options", ["", "--architecture llama --config NKV=1", "--architecture llama --kernels plain"])
def test_the_table_gives_each_kernels_rates_and_its_share_of_the_nearest_limit(options, profile, tmp_path):
    table = profile(options)
    rows = {name: rest for name, *rest in re.findall(ROW, table, re.M)}
    assert len(rows) == table.count(" calls ") >= 14 and table.endswith("1.0 GB/s in a copy, and 4 GFLOP/s ")
    assert (rows["matmul_backward"][-1], rows["adamw"][-1]) == ("arithmetic", "memory")
    for _, gb, gflop, share, _ in rows.values():
        expected = max(float(gb.replace(",", "")), float(gflop.replace(",", "")) / 4)
        assert int(share) / 100 == pytest.approx(expected, abs=0.06)
    assert ("repeat_kv_forward" in rows) == ("plain" in options) and ("grouped_attention_forward" in rows) == (
        "NKV" in options
    )
    assert sum(float(ms) for ms, *_ in rows.values()) < sum(metrics(tmp_path / "run", "ms")[1:]) / 2 + 0.1


def test_the_rates_are_for_the_whole_window(profile, monkeypatch):
    """Here every call takes a millisecond, so a rate is one call's work."""
    monkeypatch.setattr("dist._HostEvent.elapsed_time", lambda *_: 1.0)
    rows = {name: rest for name, *rest in re.findall(ROW, profile(), re.M)}
    values = 12 * 32 * 4 * 128
    assert rows["gelu_forward"] == ["2.00", f"{8 * values / 1e6:.1f}", f"{8 * values / 1e6:.1f}", "157", "memory"]


def test_an_edited_op_gets_no_rates(profile, monkeypatch):
    edit(monkeypatch, kernels, "gelu_forward", "0.5 * h", "0.4 * h")
    table = profile()
    assert re.findall(r"^  (\w+) .* calls +edited, ", table, re.M) in (
        ["gelu_forward", "gelu_backward"],
        ["gelu_backward", "gelu_forward"],
    )


def test_a_run_without_a_window_does_not_time_a_copy(tokens, monkeypatch):
    monkeypatch.setattr(machine, "copy_ceiling", None)
    train_gpt2.main(f"{tokens} --num_iterations 1".split())
