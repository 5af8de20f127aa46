"""The banner shows the settings that matter, the output folder has them all, and each warning is printed once."""

import json
import re

from llmpy import flags
from tests.helpers import job, run, train


def shown(title, output):
    (lines,) = re.findall(rf"^{title} +(.*(?:\n {{9}}.*)*)", output, re.M)
    return dict(word.split("=") for word in lines.split())


def test_it_shows_what_was_given_and_what_was_chosen(tokens, tmp_path, capsys):
    train(f"{tokens} --num_iterations 2 --beta2 0.95 --profile_steps 1:1", tmp_path / "run")
    out = capsys.readouterr().out
    given, chosen = shown("given", out), shown("chosen", out)
    assert set(given) == {*re.findall(r"--(\w+)", tokens), "num_iterations", "beta2", "profile_steps", "output_dir"}
    assert chosen["learning_rate"] == "0.002" and chosen["dtype"] == "float32" and not given.keys() & chosen.keys()
    assert not chosen.keys() & {"muon_lr_factor", "offload_dir", "offload_slots", "sample_tokens", "timeout", "top_k"}
    saved = json.loads((tmp_path / "run/run_settings.json").read_text())
    assert (
        saved["version"] == 1
        and saved["given"] == sorted(given)
        and set(saved["settings"]) == set(flags.DEFAULTS) - {"prompt"}
    )
    assert all(str(saved["settings"][name]) == value for name, value in (given | chosen).items())


def test_a_resume_shows_what_it_inherits_and_scoring_shows_no_optimizer(tokens, tmp_path, capsys):
    train(f"{tokens} --num_iterations 2 --beta2 0.5 --optimizer muon", folder := tmp_path / "run")
    capsys.readouterr()
    train("--resume 1 --device cpu --num_iterations 3", folder)
    assert shown("chosen", capsys.readouterr().out).items() >= {"beta2": "0.5", "muon_lr_factor": "8.0"}.items()
    before = (folder / "run_settings.json").read_bytes()
    assert run(f"--resume 1 --device cpu --inference_only 1 --sample_tokens 1 --output_dir {folder}") == 0
    assert not shown("chosen", capsys.readouterr().err).keys() & {*flags.flags_from("num_iterations", "beta2")}
    assert (folder / "run_settings.json").read_bytes() == before


def test_two_ranks_print_a_warning_once(tokens, tmp_path):
    options = f"{tokens} --num_iterations 1 --input_val_bin {tmp_path / 'train.bin'}"
    assert job(2, "none", options).count("train.bin is trained on") == 1
