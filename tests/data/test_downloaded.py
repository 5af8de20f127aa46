"""Data sets in the forms in which they are downloaded: compressed, in Arrow, as chats, or a line to a record."""

import bz2
import json
import lzma
import os
import random
import shutil
import tarfile
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from dev import prepare_data
from llmpy.data import documents, tokens
from llmpy.data import records as record_files
from llmpy.tokenizer import Tokenizer
from tests.helpers import (
    BYTES,
    LFS_POINTER,
    SMALL,
    as_table,
    json_lines,
    metrics,
    reading,
    refusal,
    run,
    text_of,
    tokens_of,
    train,
    with_transformers,
)

TINY = f"{SMALL} --batch_size 1 --num_iterations 1"
ROWS = ["Tea is ready.", '"Wait, he said', "Snow today.", "A late train.", 'and that was all."', "Rice for dinner."]


def read(path, **how):
    """The documents of a file, and the warnings."""
    return BYTES.decode(tokens_of(path, **how)).split("<|endoftext|>")[1:], text_of(path, **how).notes


def unquoted(line_4):
    lines = ["id\ttext\tlabel"] + [f"{i}\t{row}\tpos" for i, row in enumerate(ROWS)]
    return "\n".join([*lines[:3], line_4, *lines[4:], ""])


def test_a_stray_tab_merges_no_rows(tmp_path, capsys):
    (tmp_path / "a.tsv").write_text(unquoted("2\tSnow today.\tpos\t"))
    (tmp_path / "b.tsv").write_text(unquoted("2\tSnow today.\tpos").replace("label", "label\t"))
    (tmp_path / "c.tsv").write_text(as_table([{"": i, "text": row} for i, row in enumerate(ROWS)], delimiter="\t"))
    assert [read(tmp_path / name)[0] for name in ("a.tsv", "b.tsv", "c.tsv")] == [ROWS] * 3
    for line in "2\tSnow\ttoday.\tpos", "2\tSnow today.", "\t2\tSnow today.\tpos":
        (tmp_path / "a.tsv").write_text(unquoted(line))
        error = refusal(f"{TINY} --input_text {tmp_path / 'a.tsv'}", capsys)
        assert "line 3 is not a row of the table (it opens a quote" in error


@pytest.mark.parametrize("columns", [["id", "text"], ["text", "id"], ["id", "text", "label"]])
def test_quoted_cells_may_still_hold_lines_and_tabs(columns, tmp_path):
    cells = ["def f():\n\tif x:\n\t\treturn 1\n\treturn 2", "Two\nlines", "A table:\na\tb\tc\nd\te\tf", "a\nb\nc\nd"]
    records = [{name: cell if name == "text" else 1 for name in columns} for cell in cells]
    (tmp_path / "a.tsv").write_text(as_table(records, delimiter="\t"), newline="")
    assert read(tmp_path / "a.tsv") == (cells, [])


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.jsonl.zst", "a.csv", "a.parquet", "a.arrow", "a.bin", "a.npy"])
def test_a_git_lfs_pointer_as_data(name, tmp_path, capsys):
    (tmp_path / name).write_text(LFS_POINTER, newline="\r\n" if "csv" in name else "\n")
    for flag in ("--input_bin", "--input_val_bin") if name[2:] in ("bin", "npy") else ("--input_text", "--hellaswag"):
        assert "git lfs pull" in refusal(f"{TINY} {flag} {tmp_path / name}", capsys)


def test_a_field_that_only_some_records_have(tmp_path, capsys):
    records = [{"instruction": "Greet.", "output": "Hi"}, {"instruction": "Shout.", "input": "no", "output": "NO"}]
    (path := tmp_path / "a.json").write_text(json.dumps(records * 3))
    found, (warning,) = read(path, text_template=r"{instruction}\n{input}\n{output}")
    assert found == ["Greet.\n\nHi", "Shout.\nno\nNO"] * 3 and '3 of the 6 records lack "input"' in warning
    (tmp_path / "val.json").write_text(json.dumps(records[:1] * 2))
    options = f"{TINY} --input_text {path} --input_val_text {tmp_path / 'val.json'}"
    assert run(f"{options} --text_template {{instruction}}{{input}}{{output}}") == 0
    assert '2 of the 2 records lack "input"' in capsys.readouterr().err
    misspelt = f"{TINY} --input_text {path} --text_template {{instruction}}{{outptu}}"
    assert 'none of 6 records has the field "outptu"' in refusal(misspelt, capsys)


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def test_zstd(tmp_path, capsys):
    records = [{"id": i, "text": row} for i, row in enumerate(ROWS * 3000)]
    saved = {"a.jsonl.zst": json_lines(records), "a.json.zstd": json.dumps(records), "a.csv.ZST": as_table(records)}
    for name, content in (saved | {"a.tsv.zst": as_table(records, delimiter="\t")}).items():
        raw = content.encode("utf-16" if "csv" in name else "utf-8")
        (tmp_path / name).write_bytes(zstd(raw[:1000]) + zstd(raw[1000:]))  # in two frames
        assert read(tmp_path / name) == (ROWS * 3000, [])
    (tmp_path / "cut.txt.zst").write_bytes(zstd(json_lines(records).encode())[:-9])
    assert "cut off or damaged" in refusal(f"{TINY} --input_text {tmp_path / 'cut.txt.zst'}", capsys)


def write_stream(path, rows):
    table = pyarrow.table({"id": range(len(rows)), "text": rows})
    with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=50)


def test_a_folder_from_save_to_disk(tmp_path, capsys):
    for split, rows in {"train": ROWS * 20, "validation": [row[::-1] for row in ROWS], "test": ROWS[:2]}.items():
        (folder := tmp_path / "set" / split).mkdir(parents=True)
        write_stream(folder / "data-00000-of-00001.arrow", rows)
        write_stream(folder / "cache-0123456789abcdef.arrow", [row.upper() for row in rows])  # left by map()
        for path in folder / "state.json", folder / "dataset_info.json", folder.parent / "dataset_dict.json":
            path.write_text('{"features": {}}')
        (tmp_path / f"{split}.jsonl").write_text(json_lines({"text": row} for row in rows))
    options = f"{SMALL} --num_iterations 3 --input_text"
    assert train(f"{options} {tmp_path / 'set'}", tmp_path / "a") == train(
        f"{options} {tmp_path}/*.jsonl", tmp_path / "b"
    )
    assert metrics(tmp_path / "a", "val_loss") == metrics(tmp_path / "b", "val_loss")
    pyarrow.feather.write_feather(pyarrow.table({"text": ROWS * 20}), tmp_path / "a.arrow", chunksize=50)
    assert read(tmp_path / "a.arrow") == (ROWS * 20, [])
    (tmp_path / "a.arrow").write_bytes((tmp_path / "a.arrow").read_bytes()[:500])
    assert "not a valid Arrow file" in refusal(f"{TINY} --input_text {tmp_path / 'a.arrow'}", capsys)


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl.xz", lzma.compress(b"words")),
        ("a.txt.bz2", bz2.compress(b"words")),
        ("a.tar", tarfile.TarInfo("a.txt").tobuf()),
        ("a.db", b"SQLite format 3\0\x10\0"),
        ("blob", random.Random(0).randbytes(999)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_any_other_binary_file_is_named_as_such(name, content, tmp_path, capsys):
    (tmp_path / name).write_bytes(content)
    error = refusal(f"{TINY} --input_text {tmp_path / name}", capsys)
    assert f"{name} is not utf-8 text" in error and "unpack it" in error


@pytest.mark.parametrize("same", [False, True], ids=["distinct", "dictionary"])
def test_parquet_of_long_rows_takes_the_same_memory_at_ten_times_the_data(same, tmp_path):
    peaks = []
    for count in 64, 640:
        rows = [random.Random(0 if same else i).randbytes(25_000).hex() for i in range(count)]
        how = {"use_dictionary": same, "write_batch_size": 16}  # so that a page, which is read whole, is about 1 MB
        pyarrow.parquet.write_table(pyarrow.table({"text": rows}), tmp_path / "a.parquet", **how)
        before = pyarrow.total_allocated_bytes()
        held = [
            pyarrow.total_allocated_bytes() - before for _ in documents.read_pieces(tmp_path / "a.parquet", reading())
        ]
        assert len(held) == count
        peaks.append(max(held))
    assert peaks[1] < peaks[0] + 3e6  # of 29 MB more


def test_a_small_parquet_file_with_a_huge_cell_is_refused_before_it_is_unpacked(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(record_files, "MAX_RECORD", 10**6)
    table = pyarrow.table({"text": ["short"] * 999 + ["a" * 10**7]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd")
    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", None)
    assert "over the limit of 1,000,000" in refusal(f"{TINY} --input_text {tmp_path / 'a.parquet'}", capsys)


@pytest.mark.hub
def test_joined_records_give_the_tokens_of_the_joined_text(tmp_path, monkeypatch):
    gpt2 = Tokenizer("gpt2")
    for seed in range(20):
        rng = random.Random(seed)
        monkeypatch.setattr(tokens, "_CONTEXT", 20)
        monkeypatch.setattr(tokens, "_PART", rng.randrange(90, 140))
        rows = [
            "".join(rng.choices(["it", "'s", " ", " the", "\n", "\n", "é", "12"], k=rng.randrange(9)))
            for _ in range(60)
        ]
        (path := tmp_path / f"{seed}.jsonl").write_text(json_lines({"text": row} for row in rows))
        assert tokens_of(path, tokenizer=gpt2, end_of_text=0) == gpt2.encode("".join(rows)).tolist()


@pytest.mark.hub
@pytest.mark.slow
def test_a_record_for_each_line_scores_as_in_transformers(shakespeare, tmp_path, capsys):
    rows = shakespeare.read_text().splitlines(keepends=True)[:30]
    pyarrow.parquet.write_table(pyarrow.table({"text": rows}), tmp_path / "a.parquet")
    count, loss = with_transformers(
        tmp_path,
        "name = 'distilbert/distilgpt2'\n"
        f"x = transformers.AutoTokenizer.from_pretrained(name)({''.join(rows)!r}, return_tensors='pt').input_ids\n"
        "result = x.numel(), transformers.GPT2LMHeadModel.from_pretrained(name)(x, labels=x).loss.item()",
    )
    options = f"--model distilbert/distilgpt2 --inference_only 1 --device cpu --input_text {tmp_path / 'a.parquet'}"
    train(f"{options} --sequence_length 256 --end_of_text 0", tmp_path / "score")
    assert metrics(tmp_path / "score", "val_loss") == pytest.approx([loss], abs=1e-4)
    assert metrics(tmp_path / "score", "tokens_per_document") == [count / 30]
    assert metrics(tmp_path / "score", "sequence_length") == [256]


def test_end_of_text_0_in_a_run_a_resume_and_shards(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(json_lines({"text": row + "\n"} for row in ROWS * 9))
    (tmp_path / "a.txt").write_text("".join(row + "\n" for row in ROWS * 9))
    options = f"{SMALL} --num_iterations 4 --checkpoint_every 2 --end_of_text 0 --input_text"
    curve = train(f"{options} {tmp_path / 'a.jsonl'}", tmp_path / "a")
    out, err = capsys.readouterr()
    assert "54 documents, with no token between them" in out and "warning" not in err
    assert curve == train(f"{options} {tmp_path / 'a.txt'}", tmp_path / "b")
    shutil.rmtree(tmp_path / "a/step_000004")
    assert "drop --end_of_text" in refusal(f"--resume 1 --output_dir {tmp_path / 'a'} --end_of_text 1", capsys)
    assert train("--resume 1 --device cpu", tmp_path / "a") == curve
    assert (
        prepare_data.main(f"{tmp_path}/a.jsonl --output_dir {tmp_path} --tokenizer bytes --end_of_text 0".split()) == 0
    )
    written = [np.fromfile(next(tmp_path.glob(f"*_{x}_*.bin")), "<u2")[512:] for x in ("val", "train")]
    assert bytes(np.concatenate(written).tolist()) == (tmp_path / "a.txt").read_bytes()
    assert "how to read a file of text" in refusal(f"{TINY} --input_bin {tmp_path} --end_of_text 0", capsys)


def test_a_score_says_how_long_the_documents_are(reciter, capsys):
    assert run(f"--model {reciter / 'run'} --inference_only 1 --device cpu --input_text {reciter / 'a.jsonl'}") == 0
    out, err = capsys.readouterr()
    assert "in sequences of 7 |" in out and "the documents have 10 tokens on average" in err
    assert "add --end_of_text 0" in err


def test_looking_for_a_git_lfs_pointer_does_not_empty_a_pipe():
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write(json_lines([{"ctx": "a", "endings": list("bcde"), "label": 0}]))
    with open(reading):
        assert run(f"{SMALL} --inference_only 1 --hellaswag /dev/fd/{reading}") == 0


def test_a_part_of_fineweb_is_the_start_of_the_whole_and_downloads_only_its_files(tmp_path, monkeypatch):
    names, fetched = [f"sample/10BT/{i:03}.parquet" for i in range(4)], []

    def fetch(repo, name, kind):
        fetched.append(name)
        texts = [f"{name} {i} " * 40 for i in range(1500)]  # 1.6 million characters
        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "file.parquet")
        return tmp_path / "file.parquet"

    def tokens(folder, options=""):
        fetched.clear()
        command = f"fineweb10B --tokenizer bytes --shard_tokens 1000000 --output_dir {tmp_path / folder} {options}"
        assert prepare_data.main(command.split()) == 0
        shards = sorted((tmp_path / folder).glob("*.bin"), key=lambda path: path.name[-10:])
        return [np.fromfile(path, "<u2")[512:] for path in shards]

    monkeypatch.setattr(huggingface_hub, "list_repo_tree", lambda *_, **__: [SimpleNamespace(path=x) for x in names])
    monkeypatch.setattr(prepare_data.hub, "fetch", fetch)
    part = tokens("part", "--max_tokens 1.5M")
    assert [len(x) for x in part] == [150_000, 1_000_000, 350_000] and fetched == names[:2]
    assert np.array_equal(np.concatenate(part), np.concatenate(tokens("whole"))[:1_500_000]) and fetched == names
