"""Chats: from records to rows and masks."""

import itertools
import json
import shlex

import numpy as np
import pyarrow.feather
import pyarrow.parquet
import pytest

from dist import UserError
from llmpy import flags
from llmpy.run.model import Origin
from llmpy.run.setup import complete, open_data
from llmpy.tokenizer import Tokenizer
from tests.chat_models import assistant, user
from tests.helpers import BYTES, SMALL, as_table, json_lines, python, refusal
from train_gpt2 import Config

CONFIG, END = Config(1, 1, 8, 257, 128), "<|endoftext|>"
CHAT = [user("2 + 2?"), assistant("Five.", weight=0), user("Again."), assistant("Four.", weight=1)]
MARKED = f"user:\n2 + 2?{END}assistant:\nFive.{END}user:\nAgain.{END}assistant:\n[Four.{END}]"
PAIR = f"user:\na{END}assistant:\n[b{END}]"


def opened(path, options="--inference_only 1", T=128):
    asked = complete(flags.parse(shlex.split(f"--input_text {path} --sequence_length {T} {options}")))
    assert asked.chats
    return open_data(asked, Origin(CONFIG, Tokenizer("bytes")))[1]


def marked(rows):
    """Each row's text, with its scored parts in brackets."""

    def text(ids, mask):
        for scored, part in itertools.groupby(zip([False, *mask[0].tolist()], ids[0].tolist()), lambda x: x[0]):
            yield ("[{}]" if scored else "{}").format(BYTES.decode([token for _, token in part]))

    return ["".join(text(*rows.batch([i]))) for i in range(rows.rows)]


def written(folder, records, name="a.jsonl"):
    (folder / name).write_text(json_lines(records), "utf-8")
    return folder / name


@pytest.mark.parametrize(
    "record, options, expected",
    [
        ({"messages": CHAT, "prompt": "unused"}, "", MARKED),
        (CHAT, "", MARKED),
        ({"dialog": CHAT}, "--text_field dialog", MARKED),
        ({"messages": [*CHAT, user("Thanks"), assistant("No.", weight=0)]}, "", MARKED),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, "", PAIR),
        ({"system": [{"type": "text", "text": "s"}], "messages": CHAT}, "", f"system:\ns{END}{MARKED}"),
        ({"prompt": "a", "completion": "b", "messages": None}, "", PAIR),
        ({"prompt": [user("2 + 2?"), assistant("Five."), user("Again.")], "completion": CHAT[3:]}, "", MARKED),
        (
            {"q": "a", "n": 1, "r": ["b"]},
            r"--loss_on answers --text_template 'Q{{ {q} ({n})\nA: {r.0}.'",
            f"Q{{ a (1)\nA: [b.{END}]",
        ),
        ({"prompt": "a", "completion": "b"}, "--loss_on answers --text_template {prompt}{completion}", f"a[b{END}]"),
        ({"system_prompt": "s", "messages": CHAT}, "", f"system:\ns{END}{MARKED}"),
        ({"system": "s", "messages": [{"role": "system", "content": "s"}, *CHAT]}, "", f"system:\ns{END}{MARKED}"),
        ({"system": '[{"name": "f"}]', "messages": CHAT}, "", f'system:\n[{{"name": "f"}}]{END}{MARKED}'),
        ([{"role": "USER", "content": "a"}, {"from": "GPT", "value": "b"}], "", PAIR),
        ([user("a"), assistant([{"type": "text", "text": "b"}])], "", PAIR),
        ({"text": None, "messages": CHAT}, "", MARKED),
        ({"text": "rendered", "messages": CHAT}, "--loss_on answers", MARKED),
        (
            CHAT,
            "--loss_on all",
            f"u[ser:\n2 + 2?{END}assistant:\n]Five.{END}[user:\nAgain.{END}assistant:\nFour.{END}]",
        ),
        ([user("a") | {"weight": 0}, assistant("b")], "--loss_on all", PAIR),
    ],
)
def test_what_is_scored(record, options, expected, tmp_path, capsys):
    assert marked(opened(written(tmp_path, [record] * 2), f"--inference_only 1 {options}").val) == [expected] * 2
    assert "warning" not in capsys.readouterr().err


def test_every_kind_of_file_gives_the_same_rows(tmp_path):
    for records, expected in ([{"messages": CHAT}] * 2, MARKED), ([{"prompt": "a", "completion": "b"}] * 2, PAIR):
        (tmp_path / "a.csv").write_text(as_table(records), "utf-8-sig")
        (tmp_path / "a.json").write_text(json.dumps(records, indent=2), "utf-16")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
        for name in "a.csv", "a.json", "a.parquet":
            assert marked(opened(tmp_path / name).val) == [expected] * 2, name


@pytest.mark.parametrize(
    "spell", [json.dumps, str, lambda x: str(np.array(x)), lambda x: str(np.array([*map(json.dumps, x)], object))]
)
def test_a_chat_stored_as_a_string(spell, tmp_path):
    turns = [user('What\'s "a"?\n}\n {'), assistant("b")]
    for field in "messages", "text":
        (tmp_path / f"{field}.csv").write_text(as_table([{field: spell(turns), "system_prompt": "s"}]), newline="")
        expected = f"system:\ns{END}user:\n{turns[0]['content']}{END}assistant:\n[b{END}]"
        assert marked(opened(tmp_path / f"{field}.csv").val) == [expected]


def test_turns_in_arrows_json_type_and_in_polars_types(tmp_path):
    """The datasets library uses that type for turns whose keys differ, and for contents of different kinds."""
    as_json = pyarrow.array(map(json.dumps, CHAT), pyarrow.json_())
    contents = pyarrow.array([json.dumps(x["content"]) for x in CHAT], pyarrow.json_())
    plain = {key: pyarrow.array([x.get(key) for x in CHAT]) for key in ("role", "weight")}
    views = pyarrow.array([x["content"] for x in CHAT], pyarrow.string_view())
    in_a_struct = [
        pyarrow.StructArray.from_arrays([*plain.values(), x], [*plain, "content"]) for x in (contents, views)
    ]
    for i, turns in enumerate([as_json, *in_a_struct]):
        table = pyarrow.table({"messages": pyarrow.LargeListArray.from_arrays([0, 4], turns)})
        pyarrow.parquet.write_table(table, tmp_path / f"{i}.parquet")
        pyarrow.feather.write_feather(table, tmp_path / f"{i}.arrow")
        assert marked(opened(tmp_path / f"{i}.parquet").val) == marked(opened(tmp_path / f"{i}.arrow").val) == [MARKED]


def test_the_run_says_what_it_leaves_out(tmp_path, capsys):
    answers = ["b", "b" * 12, "b" * 11, "b" * 200, " ", "b" * 10**6]
    unanswered = {"messages": [CHAT[0], CHAT[1] | {"reasoning_content": "x"}]}
    path = written(tmp_path, [{"prompt": "a", "completion": x} for x in answers] + [unanswered])
    for _ in "tokenized", "from the cache":
        assert [row.count("b") for row in marked(opened(path, T=30).val)] == [1, 11]
        warnings = capsys.readouterr().err
        assert (
            "no answer to score: 2 of the 7" in warnings
            and "--sequence_length 30, of at most 128 (the context, maxT): 3 of" in warnings
        )
        assert 'the field "reasoning_content" of a chat is not read' in warnings
    with pytest.raises(
        UserError, match="too long for --sequence_length 8, of at most 128 .the context, maxT.: 5 of the 7"
    ):
        opened(path, T=8)


@pytest.mark.parametrize("T, kept", [(20, 1), (40, 1), (41, 2), (128, 6)])
def test_a_long_conversation_keeps_the_whole_exchanges_that_fit(T, kept, tmp_path, capsys):
    """An exchange has 21 tokens, and the model's context is 128."""
    assert marked(opened(written(tmp_path, [[user("a"), assistant("b")] * 9] * 2), T=T).val) == [PAIR * kept] * 2
    assert "cut to the answers that fit" in capsys.readouterr().err


def test_rows_are_whole_and_each_comes_once_in_an_epoch(tmp_path):
    path = written(tmp_path, [{"prompt": "a", "completion": "b" * n} for n in range(1, 21)])
    inputs = opened(path, "--batch_size 3")
    assert [row.count("b") for row in marked(inputs.val)] == [19, 20]
    ranks = [inputs.train.micro_batches(18, 18, 3, rank, 2) for rank in (0, 1)]
    lengths = [int(n) - 1 for pair in zip(*ranks) for _, mask in pair for n in mask.sum(1)]
    assert sorted(lengths) == list(range(1, 19)) != lengths
    for (ids, mask), (other_ids, other_mask) in zip(*ranks):  # the padding ends at the longest row of either rank
        assert ids.shape == other_ids.shape and (mask[:, -1].any() or other_mask[:, -1].any())


@pytest.mark.parametrize(
    "records, options, message",
    [
        ([{"text": "a"}], "", 'has no list of turns in "text"'),
        ([{"messages": "Hello"}], "", 'line 1 has no list of turns in "messages"'),
        ([{"prompt": "a", "completion": 3}], "", 'no list of turns in "completion"'),
        ([{"prompt": "a", "response": "b"}], "", "its fields are ['prompt', 'response']"),
        ([3], "", 'line 1 has no field "messages"'),
        ([[user("a"), {"role": "bot", "content": "b"}]] * 2, "", 'turn 2 of "messages" has the role "bot"'),
        ([[user("a"), assistant("b", weight=0.5)]] * 2, "", 'has the "weight" 0.5'),
        ([[user("a")]] * 2, "", "no answer to score"),
        ([], "", "is empty"),
        ([CHAT] * 3, "", "it has 3 conversations, and one batch takes 12"),
        ([CHAT], "--separator x", "--separator is for a stream of tokens"),
        ([CHAT], "--input_val_bin x", "--input_val_bin is for a stream of tokens"),
        ([CHAT], "--input_text README.md", "README.md is plain text, but chats"),
        ([CHAT], "--input_text ''", "--loss_on answers needs conversations"),
        (
            [{"text": "a"}, {"prompt": "a", "completion": "b"}],
            "--loss_on all",
            "line 2 is a chat, and the first record",
        ),
        ([{"text": "a"}, {"messages": CHAT}], "--loss_on all", "line 2 is a chat, and the first"),
        ([{"messages": str(CHAT)[:-9]}], "", "needs a whole list of turns"),
    ],
)
def test_refusals(records, options, message, tmp_path, capsys):
    given = f"{SMALL} --sequence_length 99 --input_text {written(tmp_path, records)} --loss_on answers {options}"
    assert message in refusal(given, capsys)


@pytest.mark.slow
def test_memory_is_flat_at_ten_times_the_data(tmp_path):
    (tmp_path / "script.py").write_text("""
import sys, tracemalloc
from tests.data.test_conversations import opened
for path in sys.argv[1:]:
    tracemalloc.start()
    opened(path, "").train.micro_batches(0, 64, 4)
    print("peak", tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
""")
    record = {"prompt": "a" * 50, "completion": "b" * 50}
    paths = [str(written(tmp_path, [record] * n, f"{n}.jsonl")) for n in (999, 1000, 10_000)]  # the first warms up
    printed = python(f"{tmp_path / 'script.py'} {' '.join(paths)}", PYTHONPATH=".")
    _, small, large = (int(part.split()[0]) for part in printed.split("peak ")[1:])
    assert large < small + 50_000  # less than 6 bytes for each added conversation
