"""Changing a kernel, and the tools in dev/."""

import re
import shutil
from importlib import import_module

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import kernels
from dev import attention, bench, gelu, grouped_attention, head, lab, matmul, muon, techniques
from llmpy.architectures import functions_of, op_of
from llmpy.tokenizer import Tokenizer
from tests.helpers import CONFIG, metrics, python, refusal, slow, train

SMALL_LAB = ["--device", "cpu", "--case", "tiny:1x8", "--rounds", "1"]
QUICK = ["layernorm_backward", "sum_of_squares", "rope_forward"]


@pytest.fixture(autouse=True)
def made_up_limits(monkeypatch):
    """To measure them would take most of each test's time."""
    monkeypatch.setattr(lab.machine, "matmul_ceiling", lambda *_: 1e11)
    monkeypatch.setattr(lab.machine, "copy_ceiling", lambda _: 1e10)


def timed_rows(out):
    return [" ".join(row) for row in re.findall(r"^\| (\w+) \| \d+ \| (\S+) \|", out, re.M)]


def test_every_version_in_the_lab_is_right(capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # test_triton.py has those
    assert lab.main(SMALL_LAB) == 0
    out = capsys.readouterr().out
    versions = [version for op in lab.OPS for version in import_module(f"dev.{op}").VERSIONS]
    on_a_gpu = out.count(". not for this device. ")
    assert out.count(". right. ") == len(versions) - on_a_gpu and "GFLOP/s" in out and "GB/s" in out
    assert all(f"right. [{v.name}] {v.gain}" in out for v in versions if isinstance(v.functions, dict))
    assert "not for this device. [triton] The loops" in out


@pytest.mark.slow
def test_the_lab_starts_without_triton():
    code = "import sys; sys.modules['triton'] = None; from dev import lab; sys.exit(lab.main())"
    out = python(f'-c "{code}" {" ".join(SMALL_LAB)} --versions triton', fresh=True)
    assert out.count("not for this device. [triton]") == 9 and "right." not in out


@pytest.mark.parametrize("module", [head, muon])
def test_the_work_that_is_counted_is_the_flops_of_kernels_py(module):
    sizes = lab.Sizes(CONFIG, 2, 8, torch.float32, torch.device("cpu"))
    (call,) = module.timed(sizes).values()
    with FlopCounterMode(display=False) as counter:
        call(kernels)
    assert lab.work_of(call, kernels.Kernels()).flops == counter.get_total_flops()


@pytest.mark.parametrize("op, module", [("head", head), ("muon", muon)])
def test_a_file_may_hold_the_head_or_muon(op, module, tmp_path, capsys):
    (tmp_path / "good.py").write_text(f"import kernels\ndef {op}(*a, **o): kernels.{op}(*a, **o)")
    (tmp_path / "idle.py").write_text(f"def {op}(*a, **o): pass")
    assert lab.run(op, [], module.timed, [str(tmp_path / "good.py"), str(tmp_path / "idle.py"), *SMALL_LAB]) == 1
    out = capsys.readouterr().out
    assert "2. WRONG" in out and "GFLOP/s" in out and [row.split()[1] for row in timed_rows(out)] == ["good.py"]


@pytest.mark.parametrize("name", [x if x in QUICK else slow(x) for x in functions_of(lab.plain_kernels())])
def test_the_lab_takes_a_file_with_any_kernel_that_the_trainer_takes(name, tmp_path, capsys):
    start = f"from dev import lab\n_plain = lab.plain_kernels().{name}\n"
    (tmp_path / "good.py").write_text(f"{start}def {name}(*a, **o): return _plain(*a, **o)")
    spoilt = "[x * 1.01 if isinstance(x, Tensor) and x.is_floating_point() else x for x in a]"
    (tmp_path / "bad.py").write_text(
        f"{start}from torch import Tensor\ndef {name}(*a, **o): return _plain(*{spoilt}, **o)"
    )
    assert lab.main([str(tmp_path / "good.py"), str(tmp_path / "bad.py"), *SMALL_LAB, "--versions", "plain"]) == 1
    out = capsys.readouterr().out
    assert re.findall(r"^(\w+) on cpu", out, re.M) == [op_of(name)] and re.search(r"WRONG .*\[bad.py\]", out)
    assert {row.split()[1] for row in timed_rows(out)} == {"plain", "good.py"}


def test_a_misspelt_op_and_an_op_that_the_lab_does_not_know(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("def rmsnorm_foward(x): return x")
    with pytest.raises(SystemExit, match="error: .* its kernels are .*rmsnorm_forward"):
        lab.main([str(tmp_path / "mine.py"), *SMALL_LAB])
    monkeypatch.setattr(kernels, "rmsnorm_foward", lambda x: x, raising=False)
    with pytest.raises(SystemExit, match="error: the lab has no inputs for rmsnorm_foward"):
        lab.main([str(tmp_path / "mine.py"), *SMALL_LAB])


@pytest.mark.parametrize("op", lab.OPS)
def test_help_lists_the_versions_by_names_of_their_own(op, capsys):
    module = import_module(f"dev.{op}")
    with pytest.raises(SystemExit):
        lab.run(op, module.VERSIONS, module.timed, ["--help"])
    listed = re.findall(r"^  \d+\. (\S+)", capsys.readouterr().out, re.M)
    assert listed == [version.name for version in module.VERSIONS] and len(set(listed)) == len(listed)


def test_versions_are_picked_by_name(capsys):
    assert lab.run("matmul", matmul.VERSIONS, matmul.timed, [*SMALL_LAB, "--versions", "tiles", "plain"]) == 0
    assert timed_rows(capsys.readouterr().out) == ["forward tiles", "forward plain", "backward plain"]
    with pytest.raises(SystemExit):
        lab.run("matmul", matmul.VERSIONS, matmul.timed, ["--versions", "tile"])
    assert "there is no version tile; choose among rows, tiles" in capsys.readouterr().err


def test_a_backward_alone_is_timed_beside_the_other_backwards(tmp_path, capsys):
    (tmp_path / "b.py").write_text("import kernels\ndef attention_backward(*a): return kernels.attention_backward(*a)")
    argv = [str(tmp_path / "b.py"), *SMALL_LAB, "--versions", "tiles"]
    assert lab.run("attention", attention.VERSIONS, attention.timed, argv) == 0
    out = capsys.readouterr().out
    assert "Its attention_forward is plain's" in out
    assert timed_rows(out) == ["forward tiles", "backward tiles", "backward b.py"]


def test_the_lab_does_not_call_a_version_wrong_for_an_edit_to_kernels_py(monkeypatch, capsys):
    monkeypatch.setattr(kernels, "GELU_CUBIC", 0.1)
    assert lab.run("gelu", gelu.VERSIONS, gelu.timed, SMALL_LAB) == 0
    out = capsys.readouterr().out
    assert "before your edit. [fused]" in out and timed_rows(out) == ["forward plain", "backward plain"]


def test_the_lab_does_not_time_a_wrong_version(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def gelu_forward(x): return x.relu()")
    assert lab.run("gelu", gelu.VERSIONS[:1], gelu.timed, [str(tmp_path / "mine.py"), *SMALL_LAB]) == 1
    out = capsys.readouterr().out
    assert "2. WRONG" in out and "| forward | 1 |" in out and "| forward | 2 |" not in out


def test_every_timed_call_gets_the_same_random_inputs():
    seen = []

    def overwriting(dout, x, db):
        seen.append(dout.clone())
        return dout.copy_(kernels.gelu_backward(dout, x, db))

    assert lab.run("gelu", [lab.Version({"gelu_backward": overwriting}, "")], gelu.timed, SMALL_LAB) == 0
    first, *rest = [dout for dout in seen if dout.dtype == torch.float32]  # the checks before them are in float64
    assert first.std() > 0.9 and rest and all(dout.equal(first) for dout in rest)


@pytest.mark.hub
def test_the_benchmarks_tokens_repeat_as_those_of_text_do(shakespeare):
    work = bench.workload("d12:16x1024", "cpu")
    (batch,) = work.batches()
    text = torch.tensor(Tokenizer("gpt2").encode(shakespeare.read_text()[:80_000])[: batch.numel()].tolist())
    real = text.unique(return_counts=True)[1]
    for tokens in batch, lab.Sizes(work.config, 16, 1024, torch.float32, batch.device).tokens(16, 1024):
        drawn = tokens.unique(return_counts=True)[1]
        assert 0.5 < drawn.max() / real.max() < 2 and 0.5 < drawn.topk(20)[0].sum() / real.topk(20)[0].sum() < 2


def test_training_with_a_file(tokens, tmp_path, capsys):
    options = f"{tokens} --num_iterations 5"
    expected = train(options, tmp_path / "a")
    assert train(f"{options} --kernels dev/my_gelu.py", tmp_path / "b") == pytest.approx(expected, abs=1e-5)
    assert "my_gelu.py: gelu" in capsys.readouterr().out
    half = "import kernels\ndef attention_backward(*args): print('mine'); return kernels.attention_backward(*args)"
    (tmp_path / "half.py").write_text(half)
    assert train(f"{options} --kernels {tmp_path / 'half.py'}", tmp_path / "c") == pytest.approx(expected, abs=1e-5)
    assert capsys.readouterr().out.count("mine\n") >= 5 * 2


@pytest.mark.parametrize(
    "code, message",
    [
        ("def gelu_forward(x): return x.relu()", "gelu_forward's out differs from the plain version's by"),
        ("def gelu_backward(dout, x): return dout", "gelu_backward() takes 2 positional arguments"),
        ("def gelu_forward(x): return x.copy_(x * (1.702 * x).sigmoid())", "gelu_forward changes its argument x"),
        ("def swiglu_forward(gate, up): return up", "defines swiglu_forward, which this model does not have"),
        ("def gelu_foward(x): return x", "defines gelu_foward, which this model does not have; its kernels are"),
        ("def gelu_forward(x: return", "SyntaxError"),
        ("x = 1", "defines no kernel"),
    ],
)
def test_a_wrong_file_is_refused(code, message, tokens, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(code)
    assert message in refusal(f"{tokens} --kernels {tmp_path / 'mine.py'}", capsys)


@pytest.mark.parametrize(
    "name, body, message",
    [
        ("rmsnorm_forward", "return _plain(a[0] if a[1] is None else a[0].add_(a[1]), None, *a[2:])", "argument x,"),
        ("rmsnorm_backward", "dx = _plain(*a); return dx if a[1] is None else a[1].copy_(dx)", "argument dresidual,"),
        ("rmsnorm_backward", "a[-1].zero_(); return _plain(*a)", "must add to that gradient, with +="),
        ("swiglu_forward", "return a[0].copy_(_plain(*a))", "swiglu_forward changes its argument gate,"),
        ("grouped_attention_backward", "dq, dk, dv = _plain(*a); return dq, 2 * dk, dv", "backward's dkey differs"),
    ],
)
def test_the_lab_and_the_trainer_name_the_same_mistake(name, body, message, tokens, tmp_path, capsys):
    path = tmp_path / "mine.py"
    path.write_text(f"from dev import lab\n_plain = lab.plain_kernels().{name}\ndef {name}(*a): {body}")
    assert lab.main([str(path), *SMALL_LAB, "--versions", "plain"]) == 1 and message in capsys.readouterr().out
    assert message in refusal(f"{tokens} --architecture llama --kernels {path}", capsys)


def test_grouped_attention_is_timed_with_the_attention_that_the_trainer_would_give_it():
    sizes = lab.Sizes(lab.AWKWARD_LLAMAS[1][0], 1, 8, torch.float32, torch.device("cpu"))
    with torch.profiler.profile() as profile:
        grouped_attention.timed(sizes)["backward"](lab.plain_kernels())
    assert sum("flash_attention_for_cpu" in event.name for event in profile.events()) == 2


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, versions",
    [
        ("auto", "compiled: layernorm, norm;.*fused: .*gelu.*adamw"),
        ("plain", "compiled: layernorm, attention, gelu, classifier, norm, adamw"),
    ],
)
def test_compiled_kernels_give_the_same_losses(kind, versions, tokens, tmp_path):
    options = f"{tokens} --kernels {kind} --num_iterations 12 --val_loss_every 0"
    output = python(f"train_gpt2.py {options} --compile 1 --output_dir {tmp_path / 'a'}", TORCH_LOGS="graph_breaks")
    assert re.search(versions, output) and "not using" not in output
    assert "Graph break" not in output and "recompile_limit" not in output
    assert metrics(tmp_path / "a") == pytest.approx(train(options, tmp_path / "b"), abs=1e-5)


@pytest.mark.slow
def test_compiling_without_a_compiler(tokens, tmp_path):
    output = python(
        f"train_gpt2.py {tokens} --compile 1", status=1, CXX="/no/g++", TORCHINDUCTOR_CACHE_DIR=str(tmp_path)
    )
    assert "--compile 1 needs a C++ compiler" in output and "Traceback" not in output


@pytest.mark.slow
def test_techniques(capsys):
    assert techniques.main(["deferred-metrics", "--device", "cpu", "--case", "tiny:1x8x2", "--rounds", "1"]) == 0
    assert "can only show on a GPU" in capsys.readouterr().out
