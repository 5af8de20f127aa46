"""What each release offered still works: its names, signatures and flags, a program, and its checkpoints."""

import dataclasses
import importlib
import inspect
import json
import os
import pkgutil
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch

import dist
import llmpy
import train_gpt2
from llmpy import flags
from llmpy.imports import FOUR_FILES
from tests import fake_cuda
from tests.editing import checkout, patched
from tests.helpers import CONFIG, CPU, ROOT, metrics, patterned, python, random_batch, run, write_shard
from tests.released.surface import parameters

RELEASED = ROOT / "tests/released"
LINES = sorted({line for path in RELEASED.glob("*.txt") for line in path.read_text(encoding="utf-8").splitlines()})
MODULES = sorted({line.split(":")[0] for line in LINES if not line.startswith("--")})


def broken_by(now, then):
    """How a call that fitted the signature `then` could fail, or change its meaning, under `now`."""
    old, new = (list(signature.parameters.values()) for signature in (then, now))
    for i, p in enumerate(old):
        q = now.parameters.get(p.name)
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            if p.kind not in [q.kind for q in new]:
                return f"{p} is gone"
        elif q is None or (p.kind == p.POSITIONAL_OR_KEYWORD and (q.kind != p.kind or new.index(q) != i)):
            return f"{p.name} is gone, or has moved"
        elif p.default is not p.empty and q.default != p.default:
            return f"the default of {p.name} has changed"
    added = [q for q in new if q.name not in then.parameters and q.kind not in (q.VAR_POSITIONAL, q.VAR_KEYWORD)]
    return next((f"{q.name} is new, and has no default" for q in added if q.default is q.empty), None)


def signature(text):
    return inspect.signature(eval(f"lambda {text}: None"))


@pytest.mark.parametrize("now", ["b, a=1", "a, c=1", "a, b=2", "a, *, b=1", "a, b=1, *, c", "a, b"])
def test_a_changed_signature_is_noticed(now):
    assert broken_by(signature(now), signature("a, b=1"))
    assert not broken_by(signature("a, b=1, c=2, *, d=3, **more"), signature("a, b=1"))


@pytest.mark.parametrize("module", MODULES)
def test_names_and_signatures(module):
    if "triton" in module:
        pytest.importorskip("triton")
    importlib.import_module(module)
    for line in [line for line in LINES if line.startswith(f"{module}:")]:
        name, called, rest = line.partition("(")
        found = pkgutil.resolve_name(name)
        assert not (called and broken_by(parameters(found), signature(rest[:-1]))), line
        starred = {}
        exec(f"from {module} import *", starred)
        assert name.split(":")[1].split(".")[0] in starred, line


def test_flags_keep_their_defaults_and_choices():
    for line in [line for line in LINES if line.startswith("--")]:
        usage, default = line.split(" = ")
        name, *choices = usage.replace(",", "").split()
        assert repr(getattr(flags.parse([]), name[2:])) == default, line
        assert [str(getattr(flags.parse([name, choice]), name[2:])) for choice in choices] == choices


def flat(x):
    x = list(x.items()) if isinstance(x, dict) else x
    return [leaf for item in x for leaf in flat(item)] if isinstance(x, list | tuple) else [x]


@pytest.mark.parametrize("folder", [RELEASED, RELEASED / "e86acbd"], ids=["4f80e46", "e86acbd"])
def test_a_program_written_against_it_finds_the_same(folder, tmp_path):
    command, env = [sys.executable, folder / "program.py", tmp_path], os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found, expected = json.loads(done.stdout), json.loads((folder / "program.json").read_text())
    for key in expected:
        close = [pytest.approx(x, abs=2e-5) if isinstance(x, float) else x for x in flat(expected[key])]
        assert flat(found[key]) == close, key


@pytest.mark.parametrize("name", ["run", "e86acbd/muon_run", "e86acbd/tokenizer_run", "e86acbd/edited_run"])
def test_its_checkpoint_resumes_along_its_curve(name, tmp_path):
    """Each is the folder of a six-step run, without the last checkpoint, and with the paths of its data made relative.

    run/ is from 4f80e46. edited_run/ was trained with that release's dev/patches/rope.patch.
    """
    folder = shutil.copytree(RELEASED / name, tmp_path / "run")
    write_shard(tmp_path / "train.bin", patterned(4000))
    shutil.copy(RELEASED / "e86acbd/text.txt", tmp_path)
    patched(tmp_path, "rope") if "edited" in name else checkout(tmp_path)
    python("train_gpt2.py --resume 1 --device cpu --output_dir run", tmp_path)
    assert len(metrics(folder)) == 6 and metrics(folder) == pytest.approx(metrics(RELEASED / name), abs=1e-5)
    assert metrics(folder, "ms")[:3] == metrics(RELEASED / name, "ms")[:3], "it started again"


def test_its_checkpoint_still_has_its_own_tokenizer():
    saved, words = RELEASED / "e86acbd/tokenizer_run/step_000003", "Die Brücke ist groß"
    expected = tokenizers.Tokenizer.from_file(str(saved / "tokenizer.json")).encode(words).ids
    assert llmpy.load(saved, device="cpu").tokenizer.encode(words).tolist() == expected and max(expected) > 256


def test_its_edited_checkpoint_is_not_taken_for_gpt2():
    with pytest.raises(llmpy.UserError, match="weight wpe is absent there"):
        llmpy.load(RELEASED / "e86acbd/edited_run", device="cpu")


def test_flags_that_were_never_resolved_and_objects_as_they_were():
    from llmpy import chunks, offload

    args = flags.parse(["--dtype", "float32", "--recompute", "0", "--offload", "cpu"])
    with fake_cuda.gpu((9, 0)) as gpu:
        model = train_gpt2.build_model(CONFIG, args, dist.Ranks(gpu))
        assert train_gpt2.train_step(model, [random_batch(CONFIG, 2, 5)], 0.1, grad_clip=None).isfinite().all()
    assert isinstance(model.store, chunks.Store) and isinstance(model.store, offload.OffloadStore)
    assert not isinstance(train_gpt2.new_model(CONFIG).store, offload.OffloadStore)
    assert dataclasses.replace(train_gpt2.memory_predictor(CONFIG, CPU, 1), world=2).world == 2
    assert train_gpt2.flags is flags and train_gpt2.dist is dist and not hasattr(train_gpt2, "no_such_name")


def test_the_reader_takes_safetensors_under_any_name(tmp_path):
    from safetensors.torch import save_file

    from llmpy import hf_model

    save_file({"wpe.weight": torch.ones(3, 2)}, tmp_path / "blob")
    hf_model.reader([tmp_path / "blob"], 5)(0, {"wpe": (wpe := torch.zeros(3, 2))})
    assert wpe.eq(1).all()


def test_threads_keep_their_own_functions():
    from llmpy.evaluate import HellaSwag

    def score(loss):
        examples = HellaSwag([(torch.arange(3), 1)] * 4, [0])
        return examples.scores(lambda _: time.sleep(0.01) or torch.full((1, 2), loss), 1, dist.Ranks(CPU)).tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(score, [1.0, 2.0])) == [[[1.0] * 4], [[2.0] * 4]]


@pytest.mark.parametrize("name", ["train_gpt2.build_model", "llmpy.log.Log.validation", "llmpy.jobs.due"])
def test_a_patch_that_a_run_no_longer_meets_draws_a_warning(name, tokens, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(name, None)
        assert run(f"{tokens} --num_iterations 1") == 0 and f"warning: {name} has been" in capsys.readouterr().err
    assert run(f"{tokens} --num_iterations 1") == 0 and capsys.readouterr().err == ""


def test_a_patch_of_a_file_that_is_now_a_package_takes_effect(tokens, tmp_path, monkeypatch):
    steps, real = [], llmpy.checkpoints.save
    with monkeypatch.context() as patch:
        patch.setattr("llmpy.checkpoints.save", lambda *args, **state: steps.append(args[2]) or real(*args, **state))
        assert run(f"{tokens} --num_iterations 2 --output_dir {tmp_path / 'a'}") == 0
    assert run(f"{tokens} --num_iterations 1 --output_dir {tmp_path / 'b'}") == 0 and steps == [2]


def test_a_patch_of_a_moved_name_takes_effect_and_can_be_undone(tokens, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("llmpy.host.free_memory", lambda: 1000)
        assert run(f"{tokens} --num_iterations 1") == 0 and "only 0.0 MB is free" in capsys.readouterr().err
    assert run(f"{tokens} --num_iterations 1") == 0 and capsys.readouterr().err == ""


def test_a_star_import_of_a_package_brings_none_of_its_files():
    exec("from llmpy.data import *", found := {"text": "mine"})
    assert found["text"] == "mine" and "Dataset" in found


@pytest.mark.parametrize("files, options", [(FOUR_FILES, "--offload cpu"), (["train_gpt2"], "--optimizer muon")])
def test_a_copy_of_its_files_is_still_gpt2(files, options, tokens, tmp_path):
    options = f"{tokens} --num_iterations 3 {options}"
    assert run(f"{options} --output_dir {tmp_path / 'now'}") == 0
    checkout(tmp_path)
    for name in files:
        old = subprocess.run(["git", "show", f"e86acbd:{name}.py"], cwd=ROOT, capture_output=True)
        if old.returncode:
            pytest.skip("needs the git history")
        (tmp_path / f"{name}.py").write_bytes(old.stdout)
    assert "edited" not in python(f"train_gpt2.py {options} --output_dir old", tmp_path)
    assert metrics(tmp_path / "old") == pytest.approx(metrics(tmp_path / "now"), abs=2e-6)
    assert json.loads((tmp_path / "old/step_000003/config.json").read_text())["model_type"] == "gpt2"
