"""Trains a byte-level BPE: python -m dev.train_tokenizer FILES --size 8192 --output my-tokenizer

FILES are files, folders or globs of whatever --input_text takes, or fineweb10B or fineweb-edu10B, which are downloaded.
Give the folder to --tokenizer. It has end-of-text, the two tokens that mark a turn of a chat, and a chat template.
Chapter 39 explains the method. The tokenizers library does the work here, because it is much faster than the lesson.
"""

import argparse
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from dev.prepare_data import FINEWEB, fineweb_files
from dist import UserError
from llmpy import console, data
from llmpy.data.documents import read_conversation, read_pieces
from llmpy.report import describe_files
from llmpy.tokenizer import END_OF_TEXT, MAX_VOCAB
from llmpy.tokenizer.loading import CHAT_TEMPLATE, SETTINGS

SPECIAL = [END_OF_TEXT, "<|im_start|>", "<|im_end|>"]
SMALLEST = 256 + len(SPECIAL)  # a token for each byte, and no merge
CHATML = """\
{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def training_files(patterns: list[str]) -> Iterator[Path]:
    """As in a run, the files of a folder that are named for validation or test are left out."""
    for pattern in patterns:
        if pattern in FINEWEB:
            yield from fineweb_files(FINEWEB[pattern][0])
        else:
            files = data.choose_files(("the input", pattern), ("", ""))
            print("files:", describe_files(files))
            yield from files.train


def texts(path: Path, args: argparse.Namespace) -> Iterator[str]:
    """The file's documents, in pieces; or the role and the text of each turn of its chats."""
    reading = data.Reading(args)
    if data.holds_chats([path], data.Reading(args)):
        for where, record in reading.records(path):
            yield from (f"{turn.role}\n{turn.content}" for turn in read_conversation(record, where, reading))
    else:
        yield from (text for _, text in read_pieces(path, reading))
    for note in reading.warnings():
        console.warn(note)


def train(pieces: Iterable[str], size: int, most: int) -> tuple[Tokenizer, int]:
    """Returns the tokenizer, and the number of characters that it has learned from, which is at most `most`."""
    characters = 0

    def counted() -> Iterator[str]:
        nonlocal characters
        for text in pieces:
            text = text[: most - characters].encode(errors="replace").decode()  # JSON can spell half of a character
            characters += len(text)
            yield from re.split("|".join(map(re.escape, SPECIAL)), text)  # they are tokens already
            if characters == most:
                return

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)  # splits into words as GPT-2 does
    tokenizer.decoder = decoders.ByteLevel()
    all_bytes = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=SPECIAL, initial_alphabet=all_bytes, show_progress=False
    )
    tokenizer.train_from_iterator(counted(), trainer)
    return tokenizer, characters


def save(tokenizer: Tokenizer, folder: Path) -> None:
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT, "pad_token": END_OF_TEXT}
    inputs = {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SETTINGS).write_text(json.dumps(settings | inputs, indent=2))
    (folder / CHAT_TEMPLATE).write_text(CHATML)
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=os.path.expanduser)
    parser.add_argument("--size", type=int, required=True, help="tokens in the vocabulary, with the special ones")
    parser.add_argument("--output", type=os.path.expanduser, required=True, help="a new folder")
    parser.add_argument("--max_characters", type=int, default=10**9, help="read only this much (default: %(default)s)")
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--text_field", default="text", help="the field or column that holds a record's text")
    parser.add_argument("--text_template", default="", help="joins several fields, as in '{question}\\n{answer}'")
    parser.add_argument("--separator", default="", help="the text between two documents of one file")
    args = parser.parse_args(argv, argparse.Namespace(loss_on="all", end_of_text=1))
    with console.safe_printing(), console.exiting(), console.explained():
        if not SMALLEST <= args.size <= MAX_VOCAB:
            raise UserError(f"--size {args.size} is not valid; give {SMALLEST} to {MAX_VOCAB}")
        if args.max_characters < 1:
            raise UserError(f"--max_characters {args.max_characters} is not valid; give 1 or more")
        if (folder := Path(args.output)).exists() and (folder.is_file() or any(folder.iterdir())):
            raise UserError(f"{folder} is not an empty folder; give another --output, so that nothing is overwritten")
        pieces = (text for path in training_files(args.files) for text in texts(path, args))
        tokenizer, characters = train(pieces, args.size, args.max_characters)
        if characters == 0:
            raise UserError(f"there is no text in {' '.join(args.files)}; give a file with text in it")
        if characters == args.max_characters:
            console.warn(f"only the first {characters:,} characters were read; for more, raise --max_characters")
        if (size := tokenizer.get_vocab_size()) < args.size:
            console.warn(f"every word of the text is one token at {size:,} tokens; for {args.size:,}, give more text")
        save(tokenizer, folder)
        print(f"learned {size:,} tokens from {characters:,} characters. Use them with --tokenizer {folder}")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
