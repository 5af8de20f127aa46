"""Shards, their order, and text as people save it."""

import gzip
import hashlib
import json
import random
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from dev import prepare_data
from dist import UserError
from llmpy import data
from llmpy.data import documents, tokens
from llmpy.tokenizer import Tokenizer
from tests.helpers import SMALL, metrics, patterned, python, refusal, run, tokens_of, train, write_shard

TEXT = "Première ligne\n\nΔεύτερη 第三 🙂 <|endoftext|> and more\u2028words\n" * 40


def shard_header(count):
    return data.header(20240520, 1, count)


def dataset(folder, sizes, T=4, seed=None):
    """Token i of shard s is 1000·s + i."""
    paths = [write_shard(folder / f"{s}.bin", 1000 * s + np.arange(n)) for s, n in enumerate(sizes)]
    return data.Dataset([data.open_shard(path) for path in paths], T, 50257, seed)


def test_unshuffled_order_is_llmcs(tmp_path):
    B, T, W = 2, 4, 3
    for rank in range(W):
        for i, batch in enumerate(dataset(tmp_path, [100]).micro_batches(0, 12, B, rank, W)):
            window = np.arange(B * T + 1) + (i * W + rank) * B * T
            assert batch[:, :-1].flatten().tolist() == window[:-1].tolist()
            assert batch[:, 1:].flatten().tolist() == window[1:].tolist()


def test_each_epoch_visits_each_row_of_uneven_shards_once(tmp_path):
    shuffled = dataset(tmp_path, [41, 0, 3, 5, 104], seed=1)
    rows = [*range(0, 40, 4), 3000, *range(4000, 4100, 4)]
    first, second = (shuffled.batch(range(e * 36, e * 36 + 36))[:, 0].tolist() for e in (0, 1))
    assert sorted(first) == sorted(second) == rows and rows != first != second
    assert dataset(tmp_path, [41, 0, 3, 5, 104], seed=2).batch(range(36))[:, 0].tolist() != first


def test_what_a_checkpoints_position_and_fingerprint_mean_never_changes(tmp_path):
    shuffled = dataset(tmp_path, [41, 104], seed=42)
    assert (shuffled.batch(range(32, 38))[:, 0].tolist(), shuffled.fingerprint) == (
        [1016, 1024, 1020, 1036, 0, 1000],
        "e2a1ec5209f93cce",
    )


def test_nanogpts_bare_files(tmp_path):
    (tmp_path / "bare.bin").write_bytes(patterned(500).astype("<u2").tobytes())
    write_shard(tmp_path / "llmc.bin", patterned(500))
    runs = [train(f"{SMALL} --num_iterations 9 --input_bin {tmp_path / n}.bin", tmp_path / n) for n in ("bare", "llmc")]
    assert runs[0] == runs[1]


def test_memory_does_not_grow_with_the_data(tmp_path):
    for i in range(5):
        with open(tmp_path / f"{i}.bin", "wb") as file:  # 10 GB in all, as holes
            file.write(shard_header(10**9))
            file.truncate(1024 + 2 * 10**9)
    tracemalloc.start()
    huge = data.Dataset([data.open_shard(path) for path in sorted(tmp_path.glob("*.bin"))], 64, 50257, seed=0)
    assert huge.batch(range(10**8, 10**8 + 100)).shape == (100, 65)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        (shard_header(500) + b"\1\0" * 400, "truncated"),
        (shard_header(500)[:100], "truncated"),
        (shard_header(2**31 - 1), "promises 2147483647 tokens"),
        (shard_header(-1), "truncated or damaged"),
        (data.header(20240520, 9, 0), "version 9"),
        (data.header(20240801, 7, 100) + bytes(200), "truncated or damaged"),
        (np.arange(65000, 262144, 500, dtype="<u4").tobytes(), "32- or 64-bit integers"),
        (data.header(20240326, 3), "an llm.c model"),
        (TEXT.encode(), "is text"),
        ("déjà vu\r\n".encode("cp1252") * 100, "is text"),
        (gzip.compress(TEXT.encode()), "an archive"),
        (np.arange(500, dtype="<i4").tobytes(), "32- or 64-bit"),
        (np.random.default_rng(0).bytes(4000), "beyond the vocabulary"),
        (np.arange(300, 900, dtype="<u2").tobytes(), "as in --tokenizer gpt2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_shard_is_named_with_the_cause(content, message, tmp_path, capsys):
    write_shard(tmp_path / "a.bin", patterned(500))
    (tmp_path / "b.bin").write_bytes(content)
    error = refusal(f"{SMALL} --input_bin '{tmp_path}/*.bin'", capsys)
    assert "b.bin" in error and message in error


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_saved_text_reads_like_the_clean_file(encoding, newline, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    assert tokens_of(tmp_path / "a.txt") == [256, *TEXT.encode()]
    record = json.dumps({"id": 1, "text": TEXT}, ensure_ascii=False)
    (tmp_path / "a.jsonl").write_text(f"{record}\n\n  \n{record}", encoding, newline=newline)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    assert tokens_of(tmp_path / "a.jsonl") == tokens_of(tmp_path / "a.jsonl.gz") == [256, *TEXT.encode()] * 2


@pytest.mark.parametrize("encoding, words", [("cp1252", "déjà vu"), ("utf-16-le", "plain"), ("shift_jis", "日本語")])
def test_an_unmarked_encoding_needs_the_flag(encoding, words, tmp_path):
    (tmp_path / "a.txt").write_text(words, encoding)
    with pytest.raises(UserError, match=r"a\.txt.*--encoding"):
        tokens_of(tmp_path / "a.txt")
    assert tokens_of(tmp_path / "a.txt", encoding=encoding) == [256, *words.encode()]


@pytest.mark.parametrize(
    "name, content, options, message",
    [
        ("a.txt", b"", "", "a.txt is empty"),
        ("a.txt", b"words", "--encoding klingon", "--encoding klingon"),
        ("a.bin", shard_header(0), "", "--input_bin"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "", "a.jsonl, line 2 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', "", "its fields are ['body']); name the text with --text_field"),
        ("a.gz", gzip.compress(TEXT.encode())[:-30], "", "if it is cut off or damaged"),
        ("a.jsonl.gz", gzip.compress(b"")[:10] + b"\xff" * 99, "", "if it is cut off or damaged"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "", "or give a glob"),
        ("a.JPG", b"\xff\xd8\xff\xe0\0\x10JFIF", "--encoding latin-1", "such as 'folder/**/*.txt'"),
    ],
    ids=["empty", "encoding", "shard", "cut", "field", "cut gzip", "corrupt gzip", "png", "jpeg"],
)
def test_wrong_text_is_named_with_the_cause(name, content, options, message, tmp_path, capsys):
    (tmp_path / name).write_bytes(content)
    assert message in refusal(f"{SMALL} --input_text {tmp_path / name} {options}", capsys)


def test_a_folder_is_tokenized_once_and_again_when_it_changes(tmp_path, capsys):
    (tmp_path / "in[1]/deep").mkdir(parents=True)
    (tmp_path / "in[1]/.DS_Store").write_bytes(b"\0\xff")
    (tmp_path / "in[1]/a.txt").write_text("a" * 499)
    for size, tokenized in (499, True), (None, False), (1499, True):
        if size:
            (tmp_path / "in[1]/deep/b.md").write_text("b" * size)
        assert run(f"{SMALL} --num_iterations 1 --input_text '{tmp_path}/in[1]'") == 0
        out, err = capsys.readouterr()
        out = " ".join(out.split())
        assert ("tokenizing" in err) == tokenized
        assert ("1,800 tokens, 200 for validation" if size == 1499 else "900 tokens, 100 for validation") in out


@pytest.mark.slow
def test_any_locale(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    options = f"{SMALL} --num_iterations 2 --input_text {tmp_path / 'a.txt'} --sample_every 2 --sample_tokens 50"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "XDG_CACHE_HOME": str(tmp_path)}
    python(f"train_gpt2.py {options} --prompt é --output_dir {tmp_path / 'c'}", **ascii_only)
    assert metrics(tmp_path / "c") == train(options, tmp_path / "here")


@pytest.mark.hub
@pytest.mark.parametrize(
    "alphabet",
    [TEXT.split(" "), "ACGT", " \n", "第三日本語。🙂é", ["'", "s", "!", " ", "re"], ["-" * 50, " " * 70, "a" * 40]],
)
def test_cutting_a_long_text_changes_no_token(alphabet, tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "_PART", 2000)
    monkeypatch.setattr(documents, "BLOCK", 530)
    gpt2 = Tokenizer("gpt2")
    for seed in range(3):
        words = "".join(random.Random(seed).choices(alphabet, k=20_000))[:20_000]
        (tmp_path / f"{seed}.txt").write_text(words, "utf-8")
        assert len(list(tokens._parts([(True, words)], gpt2))) > 3
        assert tokens_of(tmp_path / f"{seed}.txt", tokenizer=gpt2) == [50256, *gpt2.encode(words)]


@pytest.mark.hub
@pytest.mark.slow
def test_a_record_of_a_million_spaces_or_of_none(tmp_path):
    records = ["a" + " " * 1_100_000 + "b", "a" + "\n" * 1_100_000 + "b", "ACGT" * 2_000_000]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": record}) for record in records))
    (tmp_path / "script.py").write_text(f"""
from pathlib import Path
from llmpy import machine, tokenizer
from tests.helpers import text_of
gpt2 = tokenizer.Tokenizer("gpt2")
gpt2.encode("")
before = machine.peak_resident()
shard = text_of(Path({str(tmp_path / "a.jsonl")!r}), tokenizer=gpt2).shard
print(machine.peak_resident() - before, shard.path)
""")
    grown, cached = python(str(tmp_path / "script.py"), PYTHONPATH=".").split()[-2:]
    assert int(grown) < 200e6  # tiktoken takes 450 MB for the last record in one piece
    assert Tokenizer("gpt2").decode(np.fromfile(cached, "<u2").tolist()).split("<|endoftext|>")[1:] == records


@pytest.mark.hub
def test_tiny_shakespeare_shards_are_llmcs(shakespeare, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare_data, "SHAKESPEARE_URL", shakespeare.as_uri())
    assert prepare_data.main(["tinyshakespeare", "--output_dir", str(tmp_path)]) == 0
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in tmp_path.glob("*.bin")} == {
        "tiny_shakespeare_val.bin": "fe99db720dc7c83e694806d4e047a952909411da1daccde4ccc2e55f40882a62",
        "tiny_shakespeare_train.bin": "8a70606be574040c26d225694f5f9759973b419852d22f7fe5c118e1b359dcc8",
    }


@pytest.mark.parametrize("name, stem", [("fineweb10B", "fineweb"), ("fineweb-edu10B", "edu_fineweb"), (None, "in")])
def test_parquet_into_shards(name, stem, tmp_path, monkeypatch, capsys):
    documents = [f"document {i} é" * (i % 5 + 1) for i in range(60)]
    (tmp_path / "in").mkdir()
    for part in 0, 1:
        table = pyarrow.table({"id": range(31), "text": [*documents[30 * part : 30 * part + 30], None]})
        pyarrow.parquet.write_table(table, tmp_path / f"in/{part}.parquet", row_group_size=7)
    listing = [SimpleNamespace(path=path) for path in ("1.parquet", "README.md", "0.parquet")]
    monkeypatch.setattr("huggingface_hub.list_repo_tree", lambda repo, folder, repo_type: listing)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, file, **_: tmp_path / "in" / file)
    argv = f"{name or tmp_path / 'in'} --output_dir {tmp_path / 'out'} --tokenizer bytes --shard_tokens 999".split()
    assert prepare_data.main(argv) == 0
    printed_flags = capsys.readouterr().out.splitlines()[-1]
    paths = [tmp_path / f"out/{stem}_val_000000.bin", *sorted(tmp_path.glob(f"out/{stem}_train_*.bin"))]
    shards = [data.open_shard(path) for path in paths]
    assert shards[1].count == 999 and len(paths) == len(list(tmp_path.glob("out/*.*")))
    written = np.concatenate([shard.read(0, shard.count, 257) for shard in shards])
    assert written.tolist() == [token for document in documents for token in [256, *document.encode()]]
    assert run(f"{SMALL} --num_iterations 1 {printed_flags}") == 0
    assert prepare_data.main(argv) == 1 and "already there" in capsys.readouterr().err


def test_a_failed_preparation_leaves_no_shard(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("words " * 10**6)
    (tmp_path / "b.parquet").write_bytes(b"PAR1 cut short")
    assert prepare_data.main(f"{tmp_path}/*.* --output_dir {tmp_path / 'out'} --tokenizer bytes".split()) == 1
    assert "b.parquet is not a valid Parquet file" in capsys.readouterr().err and not list(tmp_path.glob("out/*"))
