"""What a user takes away: samples, clean stdout, TensorBoard's files, plots, and a comparison with transformers."""

import json
import re
import shutil
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import llmpy
from dev import plot
from tests.helpers import ROOT, SMALL, metrics, python, refusal, run, train


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """A run that knows one document by heart."""
    folder = tmp_path_factory.mktemp("reciter")
    (folder / "a.jsonl").write_text('{"text": "Q:\\nabcdef"}\n' * 99)
    options = f"{SMALL} --n_embd 32 --sequence_length 7 --num_iterations 80 --learning_rate 0.01"
    train(f"{options} --input_text {folder / 'a.jsonl'}", folder / "run")
    return folder


def samples(options, capsys):
    capsys.readouterr()
    assert run(f"--inference_only 1 --device cpu {options}") == 0
    out, err = capsys.readouterr()
    found = re.findall(r"--- sample ---\n(.*?)\n--------------\n", out, re.S)
    assert out == "".join(f"--- sample ---\n{x}\n--------------\n" for x in found) and "parameters" in err
    return found


def test_a_sample_can_stop_at_the_end_of_its_document(reciter, capsys):
    options = f"--model {reciter / 'run'} --temperature 0 --sample_tokens 8"
    assert samples(f"{options} --prompt 'Q:\na'", capsys) == ["Q:\nabcdef<|endoftext|>Q:"]
    assert samples(f"{options} --prompt 'Q:\na' --stop_at_end 1", capsys) == ["Q:\nabcdef"]
    assert samples(f"{options} --prompt 'ef<|endoftext|>' --stop_at_end 1", capsys) == ["ef<|endoftext|>Q:\nabcde"]
    model = llmpy.load(reciter / "run", device="cpu")
    assert llmpy.generate(model, "", 50, temperature=0, stop_at_end=True) == "Q:\nabcdef"
    assert run(f"{options} --inference_only 1 --prompt 'Q:\\n'") == 0 and "for a line break" in capsys.readouterr().err


def test_several_samples_differ_and_repeat(reciter, capsys):
    options = f"--model {reciter / 'run'} --temperature 5 --sample_tokens 20"
    first, again, other = (samples(f"{options} --num_samples 3 --seed {seed}", capsys) for seed in (1, 1, 2))
    assert first == again and len({*first, *other}) == 6 and samples(f"{options} --seed 1", capsys) == first[:1]
    assert "would all be the same" in refusal(f"{options} --num_samples 2 --top_k 1", capsys)


def test_stdout_has_only_the_scores(reciter, capsys):
    (reciter / "h.jsonl").write_text(json.dumps({"ctx": "a", "endings": [*"abcd"], "label": 0}))
    data = f"--input_text {reciter / 'a.jsonl'} --hellaswag {reciter / 'h.jsonl'}"
    assert run(f"--model {reciter / 'run'} --inference_only 1 --device cpu {data}") == 0
    lines = r"val loss \d\.\d{6} at step 0\nscored 989 tokens.*\nHellaSwag accuracy \d\.\d{4} at step 0\n"
    assert re.fullmatch(lines, capsys.readouterr().out)


def assert_mirrored(folder):
    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert set(events.Tags()["scalars"]) == {key for row in rows for key in row} - {"step", "version"}
    for key in events.Tags()["scalars"]:
        ours = [x for row in rows if key in row for x in (row["step"], row[key])]
        assert [x for event in events.Scalars(key) for x in (event.step, event.value)] == pytest.approx(ours, rel=1e-6)


def test_tensorboard_holds_what_the_metrics_hold_across_resumes(tokens, tmp_path, capsys, monkeypatch):
    folder = tmp_path / "run"
    train(f"{tokens} --num_iterations 6 --checkpoint_every 3 --val_loss_every 2 --keep_checkpoints 0", folder)
    for options in "--tensorboard 1 --learning_rate 0.1", "--num_iterations 5", "--num_iterations 8":
        if "8" not in options:
            shutil.rmtree(folder / "step_000006")  # so steps are taken back, and taken again with other losses
        train(f"--device cpu --resume 1 {options}" + " --tensorboard 1" * ("5" in options), folder)
        assert_mirrored(folder)
    assert len(metrics(folder)) == 8
    assert "needs a folder" in refusal(f"{tokens} --tensorboard 1", capsys)
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert "pip install tensorboard" in refusal(f"{tokens} --tensorboard 1 --output_dir {tmp_path / 'b'}", capsys)


def test_a_run_outlives_a_failure_to_write_for_tensorboard(tokens, tmp_path, capsys):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/tensorboard").touch()
    assert len(train(f"{tokens} --num_iterations 2 --tensorboard 1", tmp_path / "run")) == 2
    assert "cannot write to" in capsys.readouterr().err


def test_plots_over_tokens_and_time_with_no_empty_panel(tokens, tmp_path):
    train(f"{tokens} --num_iterations 2 --val_loss_every 0", tmp_path / "a")
    assert [axes.get_title() for axes in plot.draw({"a": plot.read(tmp_path / "a")}).axes] == [
        "training loss", "gradient norm", "tokens/s",
    ]  # fmt: skip
    train(f"{tokens} --resume 1 --num_iterations 4 --total_batch_size 192 --val_loss_every 3", tmp_path / "a")
    train(f"{tokens} --num_iterations 2 --batch_size 2", tmp_path / "b")
    runs = {name: plot.read(tmp_path / name) for name in "ab"}

    def drawn(x, panel):
        return [line.get_xdata().tolist() for line in plot.draw(runs, x).axes[panel].lines if line.get_label() in runs]

    assert drawn("tokens", 0) == [[96, 192, 384, 576], [16, 32]] and drawn("tokens", 1) == [[384, 576], [0, 32]]
    assert drawn("time", 0)[0][-1] == pytest.approx(sum(metrics(tmp_path / "a", "ms")) / 1000)
    plot.main([str(tmp_path / "a"), str(tmp_path / "b"), "--x", "time", "--output", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "before", ["", "try:\n import transformers; transformers.GPT2Model\nexcept ImportError: pass\n"]
)
def test_the_documented_comparison_with_transformers_inside_the_checkout(before, reciter, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/running.md").read_text(encoding="utf-8"), re.S)
    code = code.replace("runs/demo/step_000400", str(reciter / "run/step_000080"))
    (tmp_path / "script.py").write_text(f"{before}{code}\nimport kernels; assert kernels is llmpy.kernels")
    ours, theirs = python(str(tmp_path / "script.py"), PYTHONPATH=".").split()[-2:]
    assert float(ours) == pytest.approx(float(theirs), abs=1e-5) and float(ours) > 0
