"""Tables, JSON, chats, separators and .npy shards give the tokens that a clean file gives, or a message."""

import csv
import gzip
import json
import random
import shlex
import shutil
import tracemalloc

import numpy as np
import pytest

from dev import prepare_data
from llmpy.data import documents as document_files
from llmpy.data import records as record_files
from llmpy.data.tokens import tokenize
from tests.helpers import (
    BYTES,
    SMALL,
    as_table,
    json_lines,
    metrics,
    patterned,
    reading,
    refusal,
    run,
    slow,
    tokens_of,
    train,
    write_shard,
)

PAIRS = [("Why, and; how?", 'So.\nAnd "so".'), ("Où est\tla gare ?", " À côté | 東京"), ('"Two" primes?', "2, 3")]
DOCUMENTS = [f"Q: {question}\nA: {answer}" for question, answer in PAIRS]
RECORDS = [
    {"id": i, "text": text, "question": q, "answer": a} for i, (text, (q, a)) in enumerate(zip(DOCUMENTS, PAIRS))
]
OTHERS = [{"text": f"Q: {a}\nA: {q}", "question": a, "answer": q} for q, a in PAIRS]
OTHER_DOCUMENTS = [record["text"] for record in OTHERS]
TEMPLATE = r"Q: {question}\nA: {answer}"
TINY = f"{SMALL} --batch_size 1 --num_iterations 1"


def expected(documents):
    return [token for document in documents for token in [256, *document.encode()]]


def table(records=RECORDS, **dialect):
    return as_table(records, **dialect)


SAVED = {
    "a.csv": table(),
    "semicolons.CSV": table(delimiter=";"),
    "bars.csv": table(delimiter="|"),
    "a.tsv": table(delimiter="\t"),
    "unicode text.txt": table(delimiter="\t"),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "excel's hint.csv": "sep=;\r\n" + table(delimiter=";"),
    "title.csv": "My questions,,,\r\n,,,\r\n" + table(),
    "empty rows.csv": "\r\n" + table() + ",,,\r\n\r\n  \r\n9,,,\r\n\x1a",
    "empty columns.csv": table([record | {"": ""} for record in RECORDS]),
    "typed header.csv": table().replace("id,text,question,answer", "ID,Text ,QUESTION,Answer"),
    "joined.csv": table(RECORDS[:1]) + "\ufeff" + table(RECORDS[1:]),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "array.jsonl": "\n " + json.dumps(RECORDS, indent=1),
    "last comma.json": json.dumps(RECORDS)[:-1] + ",\n]\n",
    "from jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "lines.json": json_lines(RECORDS),
    "a.jsonl": json_lines(RECORDS),
}


@pytest.mark.parametrize("name", SAVED)
def test_records_however_they_were_saved(name, tmp_path, monkeypatch):
    monkeypatch.setattr(record_files, "BLOCK", 64)
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        (path := tmp_path / f"{encoding} {name}").write_text(SAVED[name], encoding, newline="")
        (packed := tmp_path / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        assert tokens_of(path) == tokens_of(packed) == tokens_of(path, text_template=TEMPLATE) == expected(DOCUMENTS)
    assert tokens_of(path, text_field="answer") == expected([answer for _, answer in PAIRS])


def test_random_tables_and_arrays(tmp_path, monkeypatch):
    for seed in range(60):
        rng = random.Random(seed)
        monkeypatch.setattr(record_files, "BLOCK", rng.randrange(20, 60))
        documents = ["x" + "".join(rng.choices("ab ,;\t|\"'\n\\é🙂[]{}", k=rng.randrange(40))) for _ in range(9)]
        columns = rng.sample(["text", "id", "url"], 3) if seed % 3 else ["text"]
        records = [{column: x if column == "text" else [True, 1.5e-9] for column in columns} for x in documents]
        (tmp_path / f"{seed}.csv").write_text(table(records, delimiter=rng.choice(",;\t|")), "utf-8", newline="")
        (tmp_path / f"{seed}.json").write_text(json.dumps(records, indent=rng.choice([None, 1])))
        assert tokens_of(tmp_path / f"{seed}.csv") == tokens_of(tmp_path / f"{seed}.json") == expected(documents)


def test_a_long_cell_and_spaces_after_the_commas(tmp_path):
    limit = 131072  # the default of the csv module
    (tmp_path / "a.csv").write_text(f'id, text\n1, "a, b"\n2, {"c" * 2 * limit}\n')
    assert tokens_of(tmp_path / "a.csv") == expected(["a, b", "c" * 2 * limit])


@pytest.mark.parametrize(
    "name, content, options, message",
    [
        ("a.csv", "Title\nid;body\n1;x", "", "no header with the columns ['text']. It begins 'Title\\nid;body'"),
        ("a.csv", "1,Hello\n2,Bye", "", "add a header if there is none"),
        ("a.csv", "text,id,text\na,1,b", "", "more than one column of the same name"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,Hello, you', "", "line 4 is not a row of the table (it has 3 cells"),
        ("a.csv", "text,id\nHello\nyou,1", "", "line 2 is not a row of the table (it has 1 cell"),
        ("a.csv", 'id,text\n1,"never closed\n2,b', "", "line 2 is not a row of the table"),
        ("a.csv", 'id,text\n1,"a \\"b\\""', "", 'write each " inside it as ""'),
        ("a.csv", table(), "--text_template '{question} {reply}'", "no header with the columns ['question', 'reply']"),
        ("a.csv", "", "", "is empty"),
        ("a.xlsx", "PK\x03\x04\x14\0", "", "save a spreadsheet as CSV"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "", "ends before its array is closed"),
        ("a.json", '[{"text": "a"},\n{"text": "b', "", "line 2 is not JSON"),
        ("a.json", '[\n{"text": "a"},\n{text: "b"}]', "", "line 3 is not JSON"),
        ("a.json", '{"data": [{"text": "a"}]}', "", "its fields are ['data']"),
        ("a.json", '{"text": {"0": "a"}}', "", 'orient="records"'),
        ("a.json", "[1, 2]", "", 'has no field "text"'),
        ("a.jsonl", '{"q": "a", "r": "b"}', "", "its fields are ['q', 'r']); name the text with --text_field, or join"),
        ("a.jsonl", '{"q": "a"}', "--text_template {r}", 'has no field "r" (its fields are'),
        ("a.jsonl", '{"q": ["a"]}', "--text_template {q}", "write q.0"),
        ("a.jsonl", '{"q": "a"}', "--text_template q", "names no field"),
        ("a.jsonl", '{"q": "a"}', "--text_template {q", "names no field"),
        ("a.jsonl", '{"q": "a"}', "--text_template {q} --text_field q", "give one of them"),
        ("a.jsonl", '{"messages": [{"role": "a", "content": null, "tool_calls": [1]}]}', "", 'turn 1 of "messages"'),
        ("a.txt", "words", "--text_template {q}", "is plain text"),
    ],
    ids=lambda value: value[:20],
)
def test_an_ambiguous_file_is_named_with_the_cause(name, content, options, message, tmp_path, capsys):
    (tmp_path / name).write_text(content, "utf-8")
    assert message in refusal(f"{TINY} --input_text {tmp_path / name} {options}", capsys)


@pytest.mark.parametrize("name, start", [("a.json", '[{"text": "'), ("a.csv", 'id,text\n1,"'), ("b.csv", "text")])
def test_a_record_past_the_limit_is_refused(name, start, tmp_path, monkeypatch, capsys):
    for limit, value in {"BLOCK": 64, "MAX_RECORD": 999, "MAX_CELL": 999}.items():
        monkeypatch.setattr(record_files, limit, value)
    (tmp_path / name).write_text(start + ("words\n" if name[0] == "a" else "word") * 999)
    assert "999" in refusal(f"{TINY} --input_text {tmp_path / name}", capsys)


@pytest.mark.parametrize("cells", [['"Great" film, he said', "b"], ['"Opened', "between", 'closed"'], ['"', 'a "b"']])
def test_tabs_without_quoting(cells, tmp_path):
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{cell}\t1\n" for cell in cells))
    (tmp_path / "b.tsv").write_text(table([{"text": cell, "label": 1} for cell in cells], delimiter="\t"), newline="")
    assert tokens_of(tmp_path / "a.tsv") == tokens_of(tmp_path / "b.tsv") == expected(cells)


def test_a_folder_of_splits(tmp_path, capsys):
    (folder := tmp_path / "set").mkdir()
    for name, records in {"train": RECORDS * 9, "validation": OTHERS, "test-00000-of-00001": RECORDS}.items():
        (folder / f"{name}.jsonl").write_text(json_lines(records))
    (tmp_path / "val.txt").write_text("##".join(OTHER_DOCUMENTS), "utf-8")
    how, options = f"--text_template '{TEMPLATE}' --separator '##' --tokenizer bytes", f"{SMALL} --num_iterations 2"
    train(f"{options} {how} --input_text {folder}", tmp_path / "a")
    out, err = capsys.readouterr()
    assert "text     27 documents" in out and "not named for this split" in err
    own = f"--input_val_text {tmp_path / 'val.txt'}"
    train(f"{options} {how} --input_text {folder / 'train.jsonl'} {own}", tmp_path / "b")
    for name, more in ("c", ""), ("d", own):
        assert prepare_data.main(shlex.split(f"{folder} {how} {more} --output_dir {tmp_path / 'shards' / name}")) == 0
        train(f"{options} --input_bin {tmp_path / 'shards' / name}", tmp_path / name)
    assert len({str([metrics(tmp_path / name, key) for key in ("loss", "val_loss")]) for name in "abcd"}) == 1
    (folder / "README.md").write_text("About this set")
    assert run(f"{options} --input_text {folder}") == 0 and "is not its data: " in capsys.readouterr().err


def test_templates(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(json_lines([{"n": 2, "a b": None, "x": {"y": ["{z}"]}}]))
    assert tokens_of(tmp_path / "a.jsonl", text_template=r"{{{n}}}\t{a b}\\n{x.y.0}") == expected(["{2}\t\\n{z}"])
    assert run(f"{TINY} --input_text {tmp_path / 'a.jsonl'} --text_template '{{x.y.0}} is a longer text'") == 0
    assert "the loss covers every token" in capsys.readouterr().out


@pytest.mark.parametrize("separator", ["<|endoftext|>", "\n\n", "\n--- next ---\n"])
def test_a_separator_anywhere_in_the_blocks(separator, tmp_path, monkeypatch):
    for seed in range(40):
        rng = random.Random(seed)
        monkeypatch.setattr(document_files, "BLOCK", rng.randrange(30, 60))
        documents = [
            "".join(rng.choices(["a", "é", " b", "\nc"][: 1 + seed % 4], k=rng.randrange(1, 90))) for _ in "12345"
        ]
        words = separator * (seed % 2) + separator.join(documents) + rng.choice(["", separator, separator + " "])
        (tmp_path / f"{seed}.txt").write_text(words, "utf-8", newline=rng.choice(["\n", "\r\n"]))
        (tmp_path / f"{seed}.jsonl").write_text(json_lines([{"text": words}]))
        for path in tmp_path.glob(f"{seed}.*"):
            assert tokens_of(path, separator=separator.replace("\n", "\\n")) == expected(documents)


@pytest.mark.parametrize(
    "name, content, options, warning",
    [
        ("a.txt", "<|endoftext|>".join(DOCUMENTS), "", "add --separator '<|endoftext|>'"),
        ("a.jsonl", json_lines([{"text": x + "<|endoftext|>"} for x in DOCUMENTS]), "", "add --separator"),
        ("a.txt", "<|endoftext|>".join(DOCUMENTS), "--separator '<|endoftext|>'", ""),
        ("a.txt", json_lines(RECORDS), "", "let its name end in .json"),
        ("a.csv", SAVED["excel's hint.csv"], "", ""),
    ],
    ids=lambda value: value[:12],
)
def test_doubts_are_voiced_by_every_run(name, content, options, warning, tmp_path, capsys):
    (tmp_path / name).write_text(content, "utf-8", newline="")
    for _ in range(2):  # the second finds its tokens in the cache
        assert run(f"{TINY} --input_text {tmp_path / name} {options}") == 0
        error = capsys.readouterr().err
        assert warning in error and ("warning" in error) == bool(warning)


@pytest.mark.parametrize(
    "name, flags", [("a.csv", []), ("indented.json", ["--text_template", TEMPLATE]), ("a.txt", ["--separator", "##"])]
)
def test_prepare_data_reads_the_same(name, flags, tmp_path):
    (tmp_path / name).write_text(SAVED.get(name, "##".join(DOCUMENTS)), "utf-8", newline="")
    assert prepare_data.main([str(tmp_path / name), "--output_dir", str(tmp_path), "--tokenizer", "bytes", *flags]) == 0
    written = [np.fromfile(next(tmp_path.glob(f"*_{x}_*.bin")), "<u2")[512:] for x in ("val", "train")]
    assert np.concatenate(written).tolist() == expected(DOCUMENTS)


@pytest.mark.parametrize("name", [slow("a.csv"), "a.json", slow("a.txt")])
def test_memory_is_flat_at_ten_times_the_data(name, tmp_path):
    peaks = []
    for count in 300, 3000:
        records = [{"id": i, "text": "some words " * 900} for i in range(count)]
        forms = {"a.csv": table, "a.json": json.dumps, "a.txt": lambda rows: "##".join(row["text"] for row in rows)}
        (tmp_path / name).write_text(forms[name](records))
        tracemalloc.start()
        pieces = document_files.read_pieces(tmp_path / name, how := reading(separator="##"))
        assert sum(map(len, tokenize(pieces, BYTES, how))) == count * 9901
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2e6  # of 27 MB more


def test_validation_text_of_its_own(tmp_path, capsys):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text(table(RECORDS * 9), "utf-8", newline="")
    (tmp_path / "in/b.jsonl").write_text(json_lines(OTHERS))
    write_shard(tmp_path / "train.bin", expected(DOCUMENTS * 9))
    write_shard(tmp_path / "val.bin", expected(OTHER_DOCUMENTS))
    options, own = f"{SMALL} --num_iterations 4 --checkpoint_every 2", f"--input_val_text {tmp_path / 'in/b.jsonl'}"
    curve = train(
        f"{options} --input_bin {tmp_path / 'train.bin'} --input_val_bin {tmp_path / 'val.bin'}", tmp_path / "a"
    )
    assert train(f"{options} --input_text {tmp_path / 'in'} {own}", tmp_path / "b") == curve
    assert "1 for training" in capsys.readouterr().out
    assert train(f"{options} --input_bin {tmp_path / 'train.bin'} {own}", tmp_path / "c") == curve
    shutil.rmtree(tmp_path / "b/step_000004")
    assert train("--resume 1 --device cpu", tmp_path / "b") == curve
    assert (
        metrics(tmp_path / "a", "val_loss")
        == metrics(tmp_path / "b", "val_loss")
        == metrics(tmp_path / "c", "val_loss")
    )
    train(f"--model {tmp_path / 'b'} --inference_only 1 --device cpu {own}", tmp_path / "score")
    assert metrics(tmp_path / "score", "bytes") == [len("".join(OTHER_DOCUMENTS).encode())]
    assert "give one of them" in refusal(f"{SMALL} {own} --input_val_bin {tmp_path / 'val.bin'}", capsys)
    train(f"{options} --input_text {tmp_path / 'in/a.csv'}", tmp_path / "d")
    assert "drop --input_val_text" in refusal(f"--resume 1 --output_dir {tmp_path / 'd'} {own}", capsys)


@pytest.mark.parametrize("dtype", ["<u2", ">u2", slow("u1"), slow("<i4"), slow("<i8")])
def test_npy_shards_are_like_bin_shards(dtype, tokens, tmp_path):
    (tmp_path / "npy").mkdir()
    np.save(tmp_path / "npy/edufineweb_train_000001", patterned(4000).astype(dtype))
    np.save(tmp_path / "npy/edufineweb_val_000000", patterned(500).astype(dtype))
    curve = train(f"{tokens} --num_iterations 4 --checkpoint_every 2", tmp_path / "a")
    assert train(f"{SMALL} --num_iterations 4 --input_bin {tmp_path / 'npy'}", tmp_path / "b") == curve
    assert metrics(tmp_path / "a", "val_loss") == metrics(tmp_path / "b", "val_loss")
    shutil.rmtree(tmp_path / "a/step_000004")
    assert train(f"--resume 1 --device cpu --input_bin {tmp_path / 'npy'}", tmp_path / "a") == curve


@pytest.mark.parametrize(
    "array, cut, message",
    [
        (np.ones(500), 0, "an array of float64"),
        (np.ones((50, 10), int), 0, "shape (50, 10)"),
        (np.array([{}] * 500), 0, "as numbers"),
        (np.ones(500, int), 9, "as numbers"),
        (np.full(500, -100), 0, "token id -100"),
        (np.full(500, 65537), 0, "token id 65537"),
    ],
)
def test_a_wrong_npy_file(array, cut, message, tmp_path, capsys):
    np.save(path := tmp_path / "a.npy", array)
    path.write_bytes(path.read_bytes()[: -cut or None])
    assert message in refusal(f"{SMALL} --input_bin {path}", capsys)
