"""Changing a kernel, and the tools in dev/."""

import shutil

import pytest

from dev import gelu, gpu_check, lab, techniques
from tests.helpers import metrics, python, refusal, train

SMALL_LAB = ["--device", "cpu", "--case", "tiny:1x8", "--rounds", "1"]


def test_every_version_in_the_lab_is_right(capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # test_triton.py has those
    assert lab.main(SMALL_LAB) == 0
    out = capsys.readouterr().out
    assert out.count(". right. ") == 19 and "GFLOP/s" in out and "GB/s" in out


def test_the_lab_does_not_time_a_wrong_version(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def gelu_forward(x): return x.relu()")
    assert lab.run("gelu", gelu.VERSIONS[:1], gelu.timed, [str(tmp_path / "mine.py"), *SMALL_LAB]) == 1
    out = capsys.readouterr().out
    assert "2. WRONG" in out and "| forward | 1 |" in out and "| forward | 2 |" not in out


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
        ("def gelu_forward(x): return x.relu()", "gelu_forward's out differs from kernels.py by"),
        ("def gelu_backward(dout, x): return dout", "gelu_backward in"),
        ("def gelu_foward(x): return x", "defines gelu_foward, which is not in kernels.py; did you mean gelu_forward?"),
        ("def gelu_forward(x: return", "SyntaxError"),
        ("x = 1", "defines no kernel"),
    ],
)
def test_a_wrong_file_is_refused(code, message, tokens, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(code)
    assert message in refusal(f"{tokens} --kernels {tmp_path / 'mine.py'}", capsys)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_kernels_give_the_same_losses(tokens, tmp_path):
    options = f"{tokens} --num_iterations 12 --val_loss_every 0"
    output = python(f"train_gpt2.py {options} --compile 1 --output_dir {tmp_path / 'a'}", TORCH_LOGS="graph_breaks")
    assert "compiled: layernorm, gelu, classifier, norm, adamw" in output
    assert "Graph break" not in output and "recompile_limit" not in output
    assert metrics(tmp_path / "a") == pytest.approx(train(options, tmp_path / "b"), abs=1e-5)


def test_compiling_without_a_compiler(tokens, tmp_path):
    output = python(
        f"train_gpt2.py {tokens} --compile 1", status=1, CXX="/no/g++", TORCHINDUCTOR_CACHE_DIR=str(tmp_path)
    )
    assert "--compile 1 needs a C++ compiler" in output and "Traceback" not in output


def test_gpu_check_at_toy_size(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    status = gpu_check.main(["--toy", "1", "--output", str(tmp_path / "report.md")])
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert status == 0 and report.count("| passed |") >= 7, report


def test_gpu_check_goes_on_past_failures(tmp_path):
    todo = [
        gpu_check.Check("crashes", "-c 1/0", 30),
        gpu_check.Check("hangs", "-c 'import time; time.sleep(99)'", 1.5),
        gpu_check.Check("says nothing", "-c pass", 30, "a result"),
        gpu_check.Check("works", "-c 'print(6 * 7)'", 30, "42"),
    ]
    assert gpu_check.report(todo, tmp_path / "report.md", "title") == 1
    report = (tmp_path / "report.md").read_text()
    assert report.count("FAILED") == 3 and "| works | passed |" in report and "ZeroDivisionError" in report


def test_techniques(capsys):
    assert techniques.main(["deferred-metrics", "--device", "cpu", "--case", "tiny:1x8x2", "--rounds", "1"]) == 0
    assert "can only show on a GPU" in capsys.readouterr().out
