"""Which files are trained on, which are validated on, and which are left out."""

import shlex

import pytest

from dev import prepare_data
from dist import UserError
from llmpy.data import choose_files
from tests.helpers import BOOK, SMALL, metrics, patterned, refusal, run, slow, train, write_shard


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
    assert "1 for training" in capsys.readouterr().out


def test_one_file_given_for_both_draws_a_warning(tokens, tmp_path, capsys):
    assert run(f"{tokens} --num_iterations 1 --input_val_bin {tmp_path / 'train.bin'}") == 0
    assert "train.bin is trained on, so its validation loss" in capsys.readouterr().err


@pytest.mark.parametrize("output", ["texts/runs/a", "texts", slow(".")])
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
        assert "tee.log changed last" in refusal(f"{options} --output_dir {tmp_path / 'texts/runs/b'}", capsys)


def make(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"The text of {name}. " * 50)


def divided(pattern, folder, val="", flag="--input_text"):
    files = choose_files((flag, str(pattern)), (flag.replace("input", "input_val"), str(val)))
    return [
        " ".join(str(path.relative_to(folder)) for path in x) for x in (files.train, files.val, sorted(files.left_out))
    ]


@pytest.mark.parametrize(
    "expected",
    [
        ["data/train-00000-of-00001-9c41.parquet", "data/validation-00000-of-00001-e7b2.parquet", ""],
        ["data/train_gen-0.parquet data/train_sft-0.parquet", "", "data/test_gen-0.parquet data/test_sft-0.parquet"],
        ["train/c1/a_train_0.jsonl.zst", "validation/c1/a_holdout_0.jsonl.zst", "test/c1/a_holdout_0.jsonl.zst"],
        ["train/a_train.txt", "valid/a_train.txt", ""],
        ["train.tsv", "dev.tsv", "LICENSE.txt README.md test.tsv"],
        ["train/00.jsonl", "val.jsonl", "test.jsonl"],
        ["en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz", ""],
        ["wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"],
        ["Stories-Train1.TXT", "Stories-Valid1.TXT", "eval.txt"],
        ["train_test_split/train.csv", "", "all.csv train_test_split/test.csv"],
        ["eng.train", "", "eng.testa eng.testb"],
        ["my_test.train.txt", "my_test.valid.txt", "my_test.test.txt"],
        ["train_val/train.csv", "train_val/val.csv", "test/test.csv"],
        ["train.txt", "train_dev.txt valid.txt", ""],
        ["test_train.txt", "", "test.txt"],
        ["training_data/train.csv", "", "training_data/test.csv"],
        ["contest.txt interval.txt testé.txt train.txt", "", ""],
        ["a.txt latest.txt strain.txt", "", "test_flight.txt"],
        ["trainset.csv", "", "testset.csv"],
        ["TrainData.csv", "ValData.csv", "TESTDATA.CSV TestData.csv myTest2.csv"],
        ["data.csv", "validation.csv", "test.csv"],
        ["train.csv", "held-out.csv holdout.csv", ""],
        ["data/train-00000-of-00001.parquet", "", "README.md"],
    ],
    ids=lambda x: x[0][:20],
)
def test_a_split_is_a_whole_word_below_the_folder(expected, tmp_path):
    make(folder := tmp_path / "my training test", " ".join(expected))
    assert divided(folder, folder) == divided(folder / "**", folder) == divided(folder / "**/*.*", folder) == expected


def test_splits_of_shards_of_a_validation_flag_and_of_two_kinds(tmp_path):
    make(tmp_path, "a/train/0.bin a/validation/0.bin a/test-0-of-1.bin b/train.txt b/valid.txt b/test.txt")
    expected = ["a/train/0.bin", "a/validation/0.bin", "a/test-0-of-1.bin"]
    assert divided(tmp_path / "a/**/*.bin", tmp_path, flag="--input_bin") == expected
    assert divided(tmp_path / "b", tmp_path, val=tmp_path / "b") == ["b/train.txt", "b/valid.txt", "b/test.txt"]
    make(tmp_path, "c/train_val.txt c/val.txt")
    with pytest.raises(UserError, match="every file .* is held out.* give its own path"):
        divided(tmp_path / "c", tmp_path)


def test_a_score_and_a_validation_flag_take_only_the_held_out_split(tmp_path):
    make(tmp_path, "a/data.csv a/test.csv b/test.csv b/validation.csv")
    assert choose_files(("", str(tmp_path / "a")), ("", ""), scoring=True).val == [tmp_path / "a/test.csv"]
    assert divided(tmp_path / "a", tmp_path, val=tmp_path / "b")[:2] == ["a/data.csv", "b/validation.csv"]


def test_a_file_that_is_named_directly_is_always_used(tmp_path):
    make(tmp_path, "README.md test.txt test-1.txt train.txt")
    for name in "README.md", "test.txt":
        assert divided(tmp_path / name, tmp_path, val=tmp_path / "train.txt") == [name, "train.txt", ""]
    assert divided(tmp_path / "test*", tmp_path) == ["test-1.txt test.txt", "", ""]
    assert divided(tmp_path / "t*", tmp_path) == ["train.txt", "", "test-1.txt test.txt"]


def test_a_file_counts_once_however_it_is_reached(tmp_path):
    make(tmp_path, "set/train/z.txt set/valid/b.txt elsewhere/c.txt")
    for link, target in {"train/a.txt": "z.txt", "train/more": "../../elsewhere"}.items():
        (tmp_path / "set" / link).symlink_to(target)
    (tmp_path / "set/train/b.txt").symlink_to("../valid/b.txt")
    expected = ["set/train/more/c.txt set/train/z.txt", "set/valid/b.txt", "set/train/a.txt set/train/b.txt"]
    assert divided(tmp_path / "set", tmp_path) == divided(tmp_path / "set/**/*.txt", tmp_path) == expected
    for loop in "one", "two":
        (tmp_path / "set" / loop).symlink_to(".")
    with pytest.raises(UserError, match="in a loop"):
        divided(tmp_path / "set", tmp_path)


def test_the_banner_names_the_files_that_are_used(tmp_path, capsys):
    make(tmp_path, "set/train/a.txt set/train/b.txt set/validation/c.txt set/test/d.txt")
    a, c, d = (tmp_path / "set" / name for name in ("train/a.txt", "validation/c.txt", "test/d.txt"))
    line = f"2 for training ({a} and 1 more); 1 for validation ({c}); 1 left out ({d})\n"
    curve = train(f"{SMALL} --num_iterations 2 --input_text {tmp_path / 'set'}", tmp_path / "run")
    assert f"files    {line}" in capsys.readouterr().out
    assert curve == train(f"{SMALL} --num_iterations 2 --input_text {a.parent} --input_val_text {c}", tmp_path / "same")
    assert prepare_data.main(shlex.split(f"{tmp_path / 'set'} --tokenizer bytes --output_dir {tmp_path / 'bin'}")) == 0
    assert line in capsys.readouterr().out
    assert curve == train(f"{SMALL} --num_iterations 2 --input_bin {tmp_path / 'bin'}", tmp_path / "shards")
    assert run(f"{SMALL} --num_iterations 1 --input_text {a}") == 0
    assert f"1 for training ({a}); 0 for validation; 0 left out. The end of" in capsys.readouterr().out


def test_a_folder_of_the_hubs_cache(tmp_path, capsys):
    make(tmp_path, "blobs/0a refs/main snapshots/1b/README")
    (revision := tmp_path / "snapshots/1b").joinpath("train-0.txt").symlink_to("../../blobs/0a")
    (revision / "train-1.txt").symlink_to("../../blobs/gone")
    assert f"one revision in it: {revision}" in refusal(f"{SMALL} --input_text {tmp_path}", capsys)
    assert divided(revision, revision) == ["train-0.txt", "", "README train-1.txt"]
    assert run(f"{SMALL} --num_iterations 1 --input_text {revision}") == 0
    assert f"a file that is not there: {revision / 'train-1.txt'}" in capsys.readouterr().err
