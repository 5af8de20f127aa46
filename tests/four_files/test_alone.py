"""The four top-level files stand alone, and the package stands on whichever copy of them was run."""

import ast
import dataclasses
import importlib.util
import re
import shutil
import sys

import pytest
import torch

import train_gpt2
from dist import UserError
from tests.helpers import CONFIG, ROOT, metrics, on_ranks, page_examples, python, random_batch, slow, train

FOUR = ["train_gpt2", "kernels", "dist", "profile_utils"]
NO_PACKAGE = "import sys; sys.modules['llmpy'] = None\n"  # importing it now fails, even where it is installed


def copy_four(folder):
    folder.mkdir(exist_ok=True)
    for name in FOUR:
        shutil.copy(ROOT / f"{name}.py", folder)
    return folder


def imports(nodes):
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from (name.split(".")[0] for name in names)


@pytest.mark.parametrize("name", FOUR)
def test_they_import_torch_the_standard_library_and_each_other(name):
    code = (ROOT / f"{name}.py").read_text(encoding="utf-8")
    ways_up = ("main",) if name == "train_gpt2" else ()
    body = [node for node in ast.parse(code).body if getattr(node, "name", "") not in ways_up]
    assert set(imports(body)) - sys.stdlib_module_names - set(FOUR) == {"torch"}
    assert not re.search(r"\b(Any|SimpleNamespace)\b", code)


@pytest.mark.slow
def test_the_pages_example_trains_alone_on_one_rank_and_on_two(tmp_path):
    (example,) = [code for code in page_examples() if "new_model" in code]
    (copy_four(tmp_path) / "example.py").write_text(NO_PACKAGE + example.replace(":.3f", ":.6f"))
    one = python("example.py", cwd=tmp_path)
    two = python("-m torch.distributed.run --standalone --nproc-per-node 2 example.py", cwd=tmp_path)
    (one,), (two,) = (re.findall(r"^loss (.*)", output, re.M) for output in (one, two))
    assert float(one) < 0.5 and float(two) == pytest.approx(float(one), abs=1e-4)  # from ln 100 = 4.6


LOOP = """
import torch, dist, train_gpt2 as t
from train_gpt2 import *

class Counting(Run):
    def batches(self, step):
        return [((torch.arange(4)[:, None] + step + torch.arange(9)) % 20).chunk(ranks.world)[ranks.rank]]

with dist.join("cpu", 60) as ranks:
    ranks.configure(overlap=True, zero_stage=1)
    assert new_model(Config(1, 1, 8, 20)).ranks.world == 1
    train(new_model(Config(2, 2, 16, 20), 0, ranks), Counting(), Schedule(num_iterations=60, learning_rate=0.01))
if ranks.rank == 0:  # were the other to fail first, torchrun might end this one before it had printed
    t.main([])
"""


def test_the_loop_runs_alone_too_and_the_command_says_what_it_lacks(tmp_path):
    (copy_four(tmp_path) / "loop.py").write_text(NO_PACKAGE + LOOP)
    outputs = [python("loop.py", tmp_path, status=1), on_ranks(2, "loop.py", tmp_path, status=1)]
    one, two = ([float(loss) for loss in re.findall(r"step \d+ \| loss (.*)", output)] for output in outputs)
    assert len(one) == 60 and one[-1] < one[0] / 3 and two == pytest.approx(one, abs=1e-4)
    assert [output.count("step 60 is not saved") for output in outputs] == [1, 1]
    assert "needs the llmpy folder" in outputs[0] and "Traceback" not in outputs[0]


class Noting(train_gpt2.Run):
    def __init__(self):
        self.events = []

    def batches(self, step):
        self.events.append(str(step))
        return [random_batch(CONFIG, 2, 4, step)]

    def validate(self, model, step):
        self.events.append("validate")

    def save(self, model, step):
        self.events.append("save")

    def sample(self, model):
        self.events.append("sample")


@pytest.mark.parametrize(
    "steps, start, expected",
    [
        (5, 0, "validate 1 2 validate 3 save 4 validate sample 5 validate save sample"),
        (5, 3, "4 validate sample 5 validate save sample"),
        (5, 5, ""),
        (0, 0, "validate sample"),
    ],
)
def test_when_the_loop_validates_saves_and_samples(steps, start, expected):
    run, schedule = Noting(), train_gpt2.Schedule(steps, 1e-3, val_loss_every=2, checkpoint_every=3, sample_every=4)
    train_gpt2.train(train_gpt2.new_model(CONFIG), run, schedule, start)
    assert " ".join(run.events) == expected


@pytest.mark.parametrize("steps, taken", [(6, 6), (20, 11)])
def test_the_loop_neither_saves_nor_samples_weights_that_have_diverged(steps, taken):
    run, schedule = Noting(), train_gpt2.Schedule(steps, 1e30, checkpoint_every=1, sample_every=1)
    with pytest.raises(UserError, match="non-finite since step 2"):
        train_gpt2.train(train_gpt2.new_model(CONFIG), run, schedule)
    assert run.events == ["1", "save", "sample", *map(str, range(2, taken + 1))]


def test_the_trainer_loads_from_its_path_and_its_annotations_are_types():
    spec = importlib.util.spec_from_file_location("never_registered", ROOT / "train_gpt2.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert [field.type for field in dataclasses.fields(module.Config)] == [int] * 5


def test_a_new_model_follows_its_seed_and_refuses_an_impossible_shape():
    a, b, other = (train_gpt2.new_model(CONFIG, seed).store.fetch(0, "forward").weights for seed in (1, 1, 2))
    assert a.any() and torch.equal(a, b) and not torch.equal(a, other)
    with pytest.raises(UserError, match="16 channels do not divide among 3 heads"):
        train_gpt2.new_model(train_gpt2.Config(1, 3, 16))


def edit(path, old, new):
    code = path.read_text(encoding="utf-8")
    assert old in code
    path.write_text(code.replace(old, new), encoding="utf-8")


@pytest.mark.parametrize("how", ["checkout", slow("installed"), slow("installed, under a profiler")])
def test_an_edited_copy_is_what_runs(how, wheel, tokens, tmp_path):
    """The copy's learning rate is 0, and its GELU speaks. With another name, it lies beside an unedited one."""
    folder = copy_four(tmp_path / "mine")
    shutil.copy(folder / "train_gpt2.py", folder / "my_trainer.py")
    edit(folder / "my_trainer.py", "    if step < warmup:\n", "    return 0\n    if step < warmup:\n")
    edit(folder / "kernels.py", "    return (0.5 * h", "    print('my gelu')\n    return (0.5 * h")
    command = f"my_trainer.py {tokens} --num_iterations 2 --kernels plain --output_dir run"
    profiler = "-m cProfile -o profile " if "profiler" in how else ""
    output = python(profiler + command, cwd=folder, fresh=True, PYTHONPATH=str(ROOT if how == "checkout" else wheel))
    assert metrics(folder / "run", "lr") == [0, 0] and "my gelu" in output


def test_a_second_copy_in_one_process_is_refused(tmp_path):
    shutil.copy(ROOT / "train_gpt2.py", tmp_path / "other.py")
    output = python("-c 'import train_gpt2, other; other.main([])'", status=1, PYTHONPATH=str(tmp_path))
    assert "llmpy is already using" in output and "| loss" not in output


@pytest.mark.parametrize("name", ["train_gpt2", "kernels"])
def test_an_installed_llmpy_says_that_it_does_not_use_copies_beside_it(name, wheel, tmp_path):
    code = f"import {name}, llmpy; llmpy.load(n_layer=1, device='cpu')"
    assert "llmpy runs its own four files" in python(f'-c "{code}"', cwd=copy_four(tmp_path), PYTHONPATH=str(wheel))


def test_a_run_sets_the_allocator(tokens, tmp_path):
    code = f"""
import train_gpt2
from llmpy import machine
machine.reuse_freed_memory = lambda: print("allocator set")
train_gpt2.main("{tokens} --num_iterations 2 --offload cpu --sample_every 2 --output_dir {tmp_path}".split())
"""
    (tmp_path / "run.py").write_text(code)
    output = python(str(tmp_path / "run.py"), PYTHONPATH=str(ROOT))
    assert "allocator set" in output
    assert metrics(tmp_path) == pytest.approx(train(f"{tokens} --num_iterations 2", tmp_path / "here"))
