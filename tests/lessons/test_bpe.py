"""The tokenizer lesson, against tiktoken and against counting done another way."""

import random
import sys
import unicodedata
from collections import Counter

import pytest
import tiktoken

from lessons import bpe
from llmpy import hub
from llmpy.tokenizer import Tokenizer
from tests import book
from tests.lesson_driver import TEXT, watch

# As OpenAI published it. The lesson's own pattern is different, since `re` has no \p.
GPT2_PATTERN = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
PIECES = ["the", " the", "aaa", "It", "'s", "'S", "'ll", "'", "’s", "12", "3.5", "...", "_", "\0", "<|endoftext|>"]
PIECES += [" ", "  ", "\n", "\r\n", "\t", "\v", "\f", "\x1c", "\x1f", "\x85", "\xa0", "\u2028", "\u3000", "\u200b"]
PIECES += [
    "ñ",
    "n\u0303",
    "ſ",
    "Привет",
    "你好",
    "مرحبا",
    "नमस्ते",
    "²",
    "Ⅷ",
    "٣",
    "½",
    "🙂",
    "👩🏽‍🚀",
    "🇳🇴",
    "\ufeff",
    "\ufffd",
]


def random_texts(count, seed=0):
    """Awkward pieces in any order, mixed with any characters that this Python's Unicode tables know."""
    rng = random.Random(seed)
    for _ in range(count):
        any_characters = [chr(rng.randrange(rng.choice([0x80, 0x3000, 0x20000]))) for _ in range(20)]
        known = [c for c in any_characters if unicodedata.category(c) not in ("Cn", "Cs")]
        yield "".join(rng.choices(PIECES + known, k=rng.randrange(30)))


@pytest.fixture(scope="module")
def trained():
    return bpe.train("".join(random_texts(60, seed=1)), 150)


def test_any_text_comes_back(trained):
    assert len(trained.vocabulary) == 256 + 150
    for text in ["", "\U0010ffff\u0378", *random_texts(500)]:
        assert bpe.decode(bpe.encode(text, trained), trained) == text
    assert bpe.decode(list("é".encode())[:1], trained) == "\ufffd"


def test_tiktoken_gives_the_same_ids_with_our_merges(trained):
    ranks = {token: i for i, token in enumerate(trained.vocabulary)}
    theirs = tiktoken.Encoding("ours", pat_str=GPT2_PATTERN, mergeable_ranks=ranks, special_tokens={})
    for text in random_texts(500):
        assert bpe.encode(text, trained) == theirs.encode_ordinary(text), text


@pytest.mark.hub
def test_gpt2s_merges_give_tiktokens_ids():
    ours = bpe.read_gpt2(hub.fetch("openai-community/gpt2", "merges.txt"))
    theirs = Tokenizer("gpt2")._encoding  # tiktoken's, made from vocab.json, which the lesson does not read
    assert ours.vocabulary == [theirs.decode_single_token_bytes(i) for i in range(50256)]
    for text in [TEXT[:20000].decode(), *random_texts(1500)]:
        assert bpe.encode(text, ours) == theirs.encode_ordinary(text), text
    assert bpe.encode("Hello world", ours) == [15496, 995]  # as the chapter shows


@pytest.mark.parametrize("header", ["", "#version: 0.2\n", "#version: 0.2 - Trained by a library\r\n"])
def test_only_a_version_line_is_skipped(header, tmp_path):
    (tmp_path / "merges.txt").write_bytes(f"{header}# #\nh e\n".encode())
    assert bpe.read_gpt2(tmp_path / "merges.txt").vocabulary[256:] == [b"##", b"he"]


def test_each_merge_is_of_the_commonest_pair():
    """Here every word is a string with a character for each token, and a word that occurs twice is there twice."""
    words = [" " + "".join(random.Random(i % 70).choices("aab", k=1 + i % 7)) for i in range(200)]
    tokenizer = bpe.train("".join(words), 1000)
    for (left, right), new in tokenizer.merges.items():
        counts = Counter(word[i : i + 2] for word in words for i in range(len(word) - 1))
        assert chr(left) + chr(right) == max(counts, key=counts.get)
        words = [word.replace(chr(left) + chr(right), chr(new)) for word in words]
    assert all(len(word) == 1 for word in words) and list(tokenizer.merges.values())[:2] == [256, 257]


def test_the_command(tmp_path):
    (tmp_path / "text").write_text("añb " * 90 + "x" * 40, encoding="utf-8")
    output = watch(f"bpe --steps 9 --input_text {tmp_path / 'text'}")["output"]
    assert output.count("| count ") == 4 and "nothing left to merge" in output
    trained_on, held_out = (line.split()[-4:] for line in output.splitlines()[-2:])
    assert trained_on == ["450", "91", "4.95", "True"] and held_out == ["40", "40", "1.00", "True"]


@pytest.mark.skipif(sys.version_info[:3] != (3, 11, 7), reason="the book's run is on that version's argparse.py")
def test_the_run_is_as_the_book_shows():
    shown = book.shown_after("python -m lessons.bpe").splitlines()
    assert set(shown) - set(watch("bpe --steps 200")["output"].splitlines()) == {"..."}
