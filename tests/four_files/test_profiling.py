"""The profiler window, the closing report and MFU."""

import json
import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import dist
import profile_utils
import train_gpt2
from tests import fake_cuda
from tests.helpers import job, metrics, python, refusal, run, train


def spans(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event.get("ph") == "X"]


def test_the_trace_holds_the_window_and_nothing_else(tokens, tmp_path):
    options = f"{tokens} --num_iterations 6"
    assert train(f"{options} --profile_steps 3:4", tmp_path / "a") == train(options, tmp_path / "b")
    names = [event["name"] for event in spans(tmp_path / "a/trace_rank0.json")]
    assert sorted(name for name in names if name.startswith("step ")) == ["step 3", "step 4"]
    for name in "forward block 0", "forward block 1", "loss", "backward block 1", "backward block 0", "update":
        assert names.count(name) == 2, name
    assert names.count("reduce") == 2 * 2  # before the norm, and after the update
    assert "data" in names and names.count("aten::native_layer_norm_backward") == 2 * 5


def test_a_window_prints_time_by_kernel_and_no_noise(tokens, tmp_path):
    output = python(
        f"train_gpt2.py {tokens} --num_iterations 4 --profile_steps 3:9 --output_dir {tmp_path}", fresh=True
    )
    table = output[output.index("time by kernel, as the mean of 2 profiled steps") : output.index("  whole profiled")]
    calls = {name: int(n) for name, n in re.findall(r"^  (\w+) .* (\d+) calls ", table, re.M)}
    expected = {"encoder": 1, "layernorm": 5, "matmul": 8, "attention": 2, "gelu": 2}
    expected = {f"{op}_{way}": n for op, n in expected.items() for way in ("forward", "backward")}
    assert calls == expected | {"matmul_backward": 9, "head": 1, "classifier": 1, "sum_of_squares": 3, "adamw": 3}
    assert sum(map(float, re.findall(r"ms +([\d.]+)%", table))) == pytest.approx(100, abs=1)
    assert not re.search("cupti|kineto|USDT|warning", output, re.I)
    assert [event["name"] for event in spans(tmp_path / "trace_rank0.json")].count("gelu_backward") == 4


def test_no_range_is_opened_outside_a_window(tokens, monkeypatch):
    monkeypatch.setattr(torch.profiler, "record_function", None)
    assert run(f"{tokens} --num_iterations 3") == 0


def test_reductions_run_during_the_backward_pass_only_with_overlap(tokens, tmp_path):
    options = f"{tokens} --n_layer 6 --n_embd 128 --sequence_length 64 --num_iterations 4 --profile_steps 3:3"
    output = job(2, "none", *(f"{options} --overlap {x} --output_dir {tmp_path / str(x)}" for x in (0, 1)))
    assert len(re.findall(r"communication: [\d.]+ ms exposed, [\d.]+ ms hidden", output)) == 2
    for overlap, rank in (0, 0), (0, 1), (1, 0), (1, 1):
        events = spans(tmp_path / f"{overlap}/trace_rank{rank}.json")
        end = max(e["ts"] + e["dur"] for e in events if e["name"].startswith("backward block"))
        reductions = [e["ts"] for e in events if e["name"] == "gloo:all_reduce"]
        assert len(reductions) >= 7 and any(start < end for start in reductions) == bool(overlap)


@pytest.mark.parametrize("kind", ["all-reduce", "reduce-scatter", "all-gather of weights", "broadcast of weights"])
def test_each_kind_of_collective_counts_as_communication(kind):
    report = profile_utils._Report()
    report.steps, report.phase_ms["reduce"], report.transfer_ms[kind] = 1, 2, 5
    assert report.lines()[-1] == "communication: 2.00 ms exposed, 3.00 ms hidden"


@pytest.fixture
def profiled_gpu(monkeypatch):
    """A stand-in GPU that notes profiler calls and steps in `log`. Calls return `status`."""
    with fake_cuda.gpu() as gpu:
        log, status = [], {}

        def call(name):
            return lambda *args, **kwargs: (log.append(name), status.get(name, 0))[1]

        @contextmanager
        def nvtx_range(name):
            log.append(f"push {name}")
            try:
                yield
            finally:
                log.append("pop")

        def step(*args, real=train_gpt2.train_step):
            if call("step")() and log.count("step") == 3:
                args[0].clock.mark("forward")
                raise KeyboardInterrupt
            return real(*args)

        def history(enabled="all", stacks="all", max_entries=None):
            assert enabled is None or stacks == "python", "symbolising C++ stacks takes minutes"
            log.append("history")

        gpu.cuda.cudart = lambda: SimpleNamespace(cudaProfilerStart=call("start"), cudaProfilerStop=call("stop"))
        gpu.cuda.memory = SimpleNamespace(_record_memory_history=history, _dump_snapshot=call("snapshot"))
        gpu.cuda.nvtx = SimpleNamespace(range=nvtx_range)
        drain = gpu.cuda.synchronize
        gpu.cuda.synchronize = lambda where: (log.append("sync"), drain(where))
        monkeypatch.setattr(dist, "choose_device", lambda *_: gpu)
        monkeypatch.setattr(train_gpt2, "train_step", step)
        yield log, status


@pytest.mark.parametrize("nsight", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_cuda_profiler_calls_surround_exactly_the_window(nsight, fails, profiled_gpu, tokens, tmp_path, monkeypatch):
    log, status = profiled_gpu
    status["step"] = fails
    if nsight:
        monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    assert run(f"{tokens} --num_iterations 4 --profile_steps 2:3 --output_dir {tmp_path}") == 130 * fails
    calls = " ".join(entry for entry in log if not entry.startswith(("push", "pop")))
    assert calls == "step sync history start step step sync stop snapshot history" + " step sync" * (not fails)
    inside = log[log.index("start") : log.index("stop")]
    assert "push backward block 1" in inside
    assert sum(entry.startswith("push") for entry in log) == inside.count("pop") == log.count("pop")
    assert (tmp_path / "trace_rank0.json").exists() != nsight


@pytest.mark.parametrize("call", ["start", "stop"])
def test_a_failed_profiler_call_is_reported(call, profiled_gpu, tokens, tmp_path, capsys):
    profiled_gpu[1][call] = 5
    assert run(f"{tokens} --num_iterations 3 --profile_steps 1:1 --output_dir {tmp_path}") == 1
    assert f"cudaProfiler{call.title()} failed with CUDA error 5" in capsys.readouterr().err


@pytest.mark.parametrize("window", ["3", "0:2", "3:2", "a:b", "900:901"])
def test_a_bad_window(window, tokens, capsys):
    assert "--profile_steps" in refusal(f"{tokens} --profile_steps {window}", capsys)


def test_the_report_sums_to_the_step_without_the_warm_up(tokens, tmp_path, capsys):
    train(f"{tokens} --num_iterations 7 --peak_tflops 0.001", tmp_path / "run")
    out = capsys.readouterr().out
    assert "mean of 5; it leaves out the first 2" in out
    phases = {name: float(ms) for name, ms in re.findall(r"^  (\w+) +([\d.]+) ms", out, re.M)}
    step = phases.pop("step")
    assert list(phases) == ["data", "forward", "loss", "backward", "reduce", "norm", "update"]
    assert sum(phases.values()) == pytest.approx(step, abs=0.05)
    assert step == pytest.approx(sum(metrics(tmp_path / "run", "ms")[2:]) / 5, abs=0.01)
    assert re.search(r"batches to the device +0.001 +1 ", out)
    flops_per_token = 6 * 27_088 + 6 * 2 * 16 * 8
    assert "27,088 parameters" in out
    expected = [speed * flops_per_token / 1e9 for speed in metrics(tmp_path / "run", "tokens_per_s")]
    assert metrics(tmp_path / "run", "mfu") == pytest.approx(expected)
