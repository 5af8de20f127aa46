"""Writes llm.c token shards: python -m dev.prepare_data INPUT [--output_dir data/NAME]

INPUT is a file, a folder or a glob of whatever --input_text takes; or one of tinyshakespeare, fineweb10B and
fineweb-edu10B, which are downloaded. The first shard is for validation.
"""

import argparse
import hashlib
import itertools
import os
import shlex
import sys
import urllib.request
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from dist import UserError
from llmpy import data, hub
from llmpy.console import safe_printing, warn
from llmpy.data import text
from llmpy.data.documents import Reading
from llmpy.data.files import Files, Given
from llmpy.data.splits import describe_files, validation_reading
from llmpy.tokenizer.builtin import BYTE_VOCAB
from llmpy.tokenizer.huggingface import HFTokenizer
from llmpy.tokenizer.loading import BESIDE_SHARDS, load_tokenizer

SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
FINEWEB = {  # name -> the data set on the hub, and llm.c's name for its shards
    "fineweb10B": ("HuggingFaceFW/fineweb", "fineweb"),
    "fineweb-edu10B": ("HuggingFaceFW/fineweb-edu", "edu_fineweb"),
}


def shakespeare_in(folder: Path, flag: str) -> Path:
    """Downloads it, unless it is there. `flag` is how a user can give a copy instead."""
    path = folder / "tiny_shakespeare.txt"
    if not path.exists():
        try:
            with urllib.request.urlopen(SHAKESPEARE_URL, timeout=60) as response:
                content = response.read()
        except OSError as error:
            raise UserError(f"cannot download {SHAKESPEARE_URL} ({error}); give a copy to {flag}") from error
        if hashlib.sha256(content).hexdigest() != SHAKESPEARE_SHA256:
            raise UserError(f"{SHAKESPEARE_URL} did not give Tiny Shakespeare; give a copy to {flag}")
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return path


def _shakespeare(source: str | None, folder: Path) -> Iterator[text.Piece]:
    """As llm.c has it: each paragraph, with the blank line after it, is a document."""
    path = Path(source) if source else shakespeare_in(folder, "--source")
    *paragraphs, last = "".join(piece for _, piece in text.pieces(path, "utf-8", "text")).split("\n\n")
    yield from ((True, paragraph + "\n\n") for paragraph in paragraphs)
    yield True, last


def _fineweb(repo: str) -> Iterator[Path]:
    """Each file is downloaded when its turn comes, into the hub's cache."""
    import huggingface_hub

    try:
        entries = huggingface_hub.list_repo_tree(repo, "sample/10BT", repo_type="dataset")
        names = sorted(entry.path for entry in entries if entry.path.endswith(".parquet"))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        raise UserError(f"cannot list {repo} on the hub ({error}); give its Parquet files to --source") from error
    return (hub.fetch(repo, name, "dataset") for name in names)


def write_shards(stream: Iterable[np.ndarray], shards: Iterable[tuple[Path, int]]) -> dict[Path, int]:
    """Fills each (path, capacity) in turn. They get their names only at the end, so a part is never taken for all."""
    arrays = iter(stream)
    tokens = next(arrays, None)
    counts: dict[Path, int] = {}
    try:
        for path, capacity in shards:
            if tokens is None:
                break
            counts[path] = 0
            with open(f"{path}.partial", "wb") as file:
                file.seek(data.HEADER_BYTES)
                while tokens is not None and (room := capacity - counts[path]):
                    counts[path] += file.write(tokens[:room].astype("<u2").tobytes()) // 2
                    tokens = tokens[room:] if len(tokens) > room else next(arrays, None)
                file.seek(0)
                file.write(data.shard_header(counts[path]))
                file.flush()
                os.fsync(file.fileno())
        if not any("_train" in path.name for path in counts):
            raise UserError(f"the input has {sum(counts.values())} tokens, none left to train on; lower --val_tokens")
        for path in counts:
            Path(f"{path}.partial").replace(path)
    finally:
        for path in counts:
            Path(f"{path}.partial").unlink(missing_ok=True)
    return counts


def _counted(stream: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    with tqdm(desc="tokenizing", unit=" tokens", unit_scale=True, mininterval=1) as bar:
        for tokens in stream:
            bar.update(len(tokens))
            yield tokens


def _prepare(args: argparse.Namespace) -> None:
    known = args.input == "tinyshakespeare" or args.input in FINEWEB
    name = args.input if known else "".join(c for c in Path(args.input).stem if c.isalnum()) or "text"
    folder = Path(args.output_dir or f"data/{name}")
    if old := [*folder.glob("*_train*.bin"), *folder.glob("*_val*.bin")]:
        raise UserError(f"{old[0]} is already there; delete the old shards, or give another --output_dir")
    reading = Reading(args.encoding, args.text_field, args.text_template, args.separator, end_of_text=args.end_of_text)
    how = reading  # for the validation files
    tokenizer = load_tokenizer(args.tokenizer)
    stream: Iterable[np.ndarray]
    shards: Any
    if args.input == "tinyshakespeare":
        if not args.end_of_text:
            raise UserError(
                "tinyshakespeare is written as llm.c writes it; for --end_of_text 0, give its file as INPUT"
            )
        stream, name = text.tokenize(_shakespeare(args.source, folder), tokenizer, args.workers), "tiny_shakespeare"
        shards = [(folder / f"{name}_val.bin", args.val_tokens or 32768), (folder / f"{name}_train.bin", 10**8)]
    else:
        if known:
            files = data.find_files(args.source, "--source", "**/*") if args.source else _fineweb(FINEWEB[name][0])
            val_files = data.find_files(args.input_val_text, "--input_val_text", "**/*") if args.input_val_text else []
            name, val = FINEWEB[name][1], args.shard_tokens
        else:
            chosen = Files(Given("the input", args.input), Given("--input_val_text", args.input_val_text))
            files, val_files = chosen.train, chosen.val
            for warning in chosen.warnings:
                warn(warning)
            print("files:", describe_files(for_training=files, for_validation=val_files, left_out=chosen.left_out))
            size = sum(path.stat().st_size for path in files)  # for a tenth: English takes some 4 bytes a GPT-2 token
            val = min(size // (10 if tokenizer.size <= BYTE_VOCAB else 40) + 1, args.shard_tokens)
        stream = text.TokenStream(files, reading, tokenizer, args.workers)
        if val_files:  # read twice: first for the size of its shard
            how = validation_reading(val_files, reading)
            val = sum(map(len, text.TokenStream(val_files, how, tokenizer, args.workers)))
            if args.val_tokens or not 0 < val <= data.MAX_SHARD_TOKENS:
                raise UserError(
                    f"{val_files[0]} gives the validation shard, with {val:,} tokens; give another, or no --val_tokens"
                )
            stream = itertools.chain(text.TokenStream(val_files, replace(how), tokenizer, args.workers), stream)
        train = ((folder / f"{name}_train_{i:06}.bin", args.shard_tokens) for i in itertools.count(1))
        shards = itertools.chain([(folder / f"{name}_val_000000.bin", args.val_tokens or val)], train)
    folder.mkdir(parents=True, exist_ok=True)
    counts = write_shards(_counted(stream), shards)
    use = args.tokenizer
    if isinstance(tokenizer, HFTokenizer):  # so that a run finds it, and notices a model that has another
        (use := folder / BESIDE_SHARDS).mkdir(exist_ok=True)
        for file, content in tokenizer.files.items():
            (use / file).write_bytes(content)
    for note in dict.fromkeys([*how.notes.values(), *reading.notes.values()]):
        warn(note)
    print(f"wrote {sum(counts.values()):,} tokens in {len(counts)} shards. Train on them with:")
    patterns = f"--input_bin '{folder / name}_train*' --input_val_bin '{folder / name}_val*'"
    print(f"--tokenizer {shlex.quote(str(use))} {patterns}")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input")
    parser.add_argument("--output_dir", type=os.path.expanduser, help="(default: data/NAME)")
    parser.add_argument(
        "--source", type=os.path.expanduser, help="a copy of a named data set that is already on this machine"
    )
    parser.add_argument("--tokenizer", type=os.path.expanduser, default="gpt2", help="as the trainer's (default: gpt2)")
    parser.add_argument("--input_val_text", default="", help="for the validation shard, in place of INPUT's start")
    parser.add_argument("--shard_tokens", type=int, default=10**8, help="(default: %(default)s)")
    parser.add_argument("--val_tokens", type=int, help="(default: llm.c's for a named data set, else about a tenth)")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--text_field", default="text", help="the field or column that holds a record's text")
    parser.add_argument("--text_template", default="", help="joins several fields, as in '{question}\\n{answer}'")
    parser.add_argument("--separator", default="", help="the text between two documents of one file")
    parser.add_argument("--end_of_text", type=int, choices=[0, 1], default=1, help="0 joins documents as they are")
    parser.add_argument("--workers", type=int, default=0, help="tokenizing threads (default: one for each core)")
    args = parser.parse_args(argv)
    if not all(0 < n <= data.MAX_SHARD_TOKENS for n in (args.shard_tokens, args.val_tokens) if n is not None):
        parser.error(f"a shard holds from 1 to {data.MAX_SHARD_TOKENS} tokens; change --shard_tokens or --val_tokens")
    with safe_printing(own_process=argv is None):
        try:
            _prepare(args)
        except (UserError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
