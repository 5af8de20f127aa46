"""Which files are trained on, which are validated on, and which are left out."""

import pytest

from tests.helpers import BOOK, SMALL, metrics, patterned, refusal, run, train, write_shard


@pytest.mark.parametrize(
    "held, flags",
    [
        ("b.bin", "--input_bin {0} --input_val_bin {0}/b.bin"),
        ("b.bin", "--input_bin '{0}/*.bin' --input_val_bin {0}/../link.bin"),
        ("val.bin", "--input_bin {0}"),
        ("web_val_000000.bin", "--input_bin {0} --input_val_bin {0}"),
    ],
)
def test_a_validation_shard_is_not_trained_on(held, flags, tokens, tmp_path, capsys):
    (folder := tmp_path / "shards").mkdir()
    write_shard(folder / "web_train_000001.bin", patterned(4000))
    (tmp_path / "link.bin").symlink_to(write_shard(folder / held, patterned(500)))
    expected = train(f"{tokens} --num_iterations 4", tmp_path / "expected")
    assert train(f"{SMALL} --num_iterations 4 {flags.format(folder)}", tmp_path / "run") == expected
    assert metrics(tmp_path / "run", "val_loss") == metrics(tmp_path / "expected", "val_loss")
    assert f"left out of --input_bin, as validation or test data: {folder / held}" in capsys.readouterr().err


def test_one_file_given_for_both_draws_a_warning(tokens, tmp_path, capsys):
    assert run(f"{tokens} --num_iterations 1 --input_val_bin {tmp_path / 'train.bin'}") == 0
    assert "train.bin is trained on, so its validation loss" in capsys.readouterr().err


def test_a_run_that_began_on_its_validation_shard_resumes_along_its_curve(tokens, tmp_path, capsys):
    """The first release took every file. Here the shard gets its telling name only once the run is under way."""
    (tmp_path / "val.bin").rename(tmp_path / "v.bin")
    options = f"{SMALL} --input_bin {tmp_path} --warmup_iters 0 --learning_rate_decay_frac 1 --resume 1"
    expected = train(f"{options} --num_iterations 6", tmp_path / "whole")
    train(f"{options} --num_iterations 3", tmp_path / "run")
    (tmp_path / "v.bin").rename(tmp_path / "val.bin")
    assert train(f"{options} --num_iterations 6", tmp_path / "run") == expected
    assert "continues with all the files that it began with" in capsys.readouterr().err


@pytest.mark.parametrize("output", ["texts/runs/a", "texts", "."])
def test_a_run_does_not_read_its_own_output_or_another_runs(output, tmp_path, capsys):
    (tmp_path / "texts/guide/step_1").mkdir(parents=True)
    (tmp_path / "texts/guide/step_1/book.txt").write_text(BOOK, "utf-8")
    (tmp_path / "texts/plan.txt").write_text(BOOK[:999], "utf-8")
    options = f"{SMALL} --input_text {tmp_path / 'texts'} --warmup_iters 0 --learning_rate_decay_frac 1 --resume 1"
    expected = train(f"{options} --num_iterations 4", tmp_path / "elsewhere")
    train(f"{options} --num_iterations 2 --profile_steps 1:1", tmp_path / output)
    assert train(f"{options} --num_iterations 4", tmp_path / output) == expected
    if output == "texts/runs/a":
        assert train(f"{options} --num_iterations 4", tmp_path / "texts/runs/b") == expected
        (tmp_path / "texts/runs/b/log.txt").write_text("step 1 | loss 5.5")
        assert train(f"{options} --num_iterations 5", tmp_path / "texts/runs/b")[:4] == expected
        (tmp_path / "texts/tee.log").write_text("step 1 | loss 5.5")
        assert "tee.log: if it is not data" in refusal(f"{options} --output_dir {tmp_path / 'texts/runs/b'}", capsys)
