"""--loss_on answers: from records to rows and masks."""

import json

import pyarrow.parquet
import pytest

from dist import UserError
from llmpy import data
from llmpy.tokenizer import Tokenizer
from tests.chat_models import assistant, user
from tests.helpers import SMALL, as_table, json_lines, python, refusal, settings_for
from train_gpt2 import Config

CONFIG, END = Config(1, 1, 8, 257, 128), "<|endoftext|>"
CHAT = [user("2 + 2?"), assistant("Five.", weight=0), user("Again."), assistant("Four.", weight=1)]
MARKED = f"user:\n2 + 2?{END}assistant:\nFive.{END}user:\nAgain.{END}assistant:\n[Four.{END}]"
PAIR = f"user:\na{END}assistant:\n[b{END}]"


def opened(path, options="--inference_only 1", T=128):
    settings = settings_for(CONFIG, f"--input_text {path} --loss_on answers --sequence_length {T} {options}")
    return data.open_conversations(settings, data.chat_template(settings, Tokenizer("bytes")), CONFIG)


def marked(rows):
    def text(scored, ids):
        return f"[{Tokenizer('bytes').decode(ids)}]" if scored else Tokenizer("bytes").decode(ids)

    return ["".join(text(*run) for run in rows.runs(i)) for i in range(rows.rows)]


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
        ({"q": "a", "n": 1, "r": ["b"]}, r"--text_template 'Q{{ {q} ({n})\nA: {r.0}.'", f"Q{{ a (1)\nA: [b.{END}]"),
        ({"prompt": "a", "completion": "b"}, "--text_template {prompt}{completion}", f"a[b{END}]"),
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


def test_the_run_says_what_it_leaves_out(tmp_path, capsys):
    answers = ["b", "b" * 12, "b" * 11, "b" * 200, " ", END]
    path = written(tmp_path, [{"prompt": "a", "completion": x} for x in answers] + [{"messages": CHAT[:2]}])
    for _ in "tokenized", "from the cache":
        assert [row.count("b") for row in marked(opened(path, T=30).val)] == [1, 11]
        warnings = capsys.readouterr().err
        assert "2 of the 7 conversations" in warnings and "no answer to score" in warnings
        assert "3 of the 7 conversations" in warnings and "raise --sequence_length to 32" in warnings
        assert f"line 6 holds {END}, which is read as ordinary text" in warnings
    assert opened(path).val.rows == 4 and "too long for the model's context of 128: 1 of" in capsys.readouterr().err
    with pytest.raises(UserError, match="too long for sequences of 8: 5 of the 7 conversations"):
        opened(path, T=8)


@pytest.mark.parametrize(
    "record, options, warning",
    [
        ({"messages": [user("a"), assistant(" ")]}, "", "line 1 has an empty answer"),
        ({"messages": [user("a"), assistant("b", train=False)]}, "", 'Every answer is learned, unless it has "weight"'),
        ({"q": "a A: b", "a": "c"}, "--text_template '{q} A: {a}'", "holds ' A: ', which this template also writes"),
    ],
)
def test_warnings(record, options, warning, tmp_path, capsys):
    assert opened(written(tmp_path, [record]), f"--inference_only 1 {options}").val.rows == 1
    assert warning in capsys.readouterr().err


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
        ([{"text": "a"}], "", 'needs a list of turns in "messages"'),
        ([{"messages": "Hello"}], "", 'line 1 has no list of turns in "messages"'),
        ([{"prompt": "a", "completion": 3}], "", "put its value in quotes"),
        (["a"], "", "line 1 is not an object"),
        ([[user("a"), {"role": "bot", "content": "b"}]] * 2, "", 'turn 2 of "messages" has the role "bot"'),
        ([[user("a"), assistant("b", weight=0.5)]] * 2, "", 'has the "weight" 0.5'),
        ([[user("a")]] * 2, "", "no answer to score"),
        ([], "", "is empty"),
        ([CHAT] * 3, "", "it has 3 conversations to train on, and one batch takes 12"),
        ([CHAT], "--separator x", "--separator is for a stream of tokens"),
        ([CHAT], "--input_val_bin x", "--input_val_bin is for a stream of tokens"),
        ([CHAT], "--input_text README.md", "--loss_on answers takes fields from records, and README.md is plain text"),
        ([CHAT], "--input_text ''", "--loss_on answers needs conversations"),
        ([{"prompt": "a", "completion": "b"}], "--loss_on all", "add --loss_on answers"),
    ],
)
def test_refusals(records, options, message, tmp_path, capsys):
    given = f"{SMALL} --sequence_length 99 --input_text {written(tmp_path, records)} --loss_on answers {options}"
    assert message in refusal(given, capsys)


@pytest.mark.slow
def test_memory_is_flat_at_ten_times_the_data(tmp_path):
    (tmp_path / "script.py").write_text("""
import sys, tracemalloc
from llmpy import data
from llmpy.tokenizer import ChatTemplate, Tokenizer
from tests.helpers import Config, settings_for
config, template = Config(1, 1, 8, 257, 128), ChatTemplate(Tokenizer("bytes"))
for path in sys.argv[1:]:
    tracemalloc.start()
    settings = settings_for(config, f"--input_text {path} --loss_on answers --sequence_length 128")
    data.open_conversations(settings, template, config).train.micro_batches(0, 64, 4)
    print("peak", tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
""")
    record = {"prompt": "a" * 50, "completion": "b" * 50}
    paths = [str(written(tmp_path, [record] * n, f"{n}.jsonl")) for n in (999, 1000, 10_000)]  # the first warms up
    printed = python(f"{tmp_path / 'script.py'} {' '.join(paths)}", PYTHONPATH=".")
    _, small, large = (int(part.split()[0]) for part in printed.split("peak ")[1:])
    assert large < small + 50_000  # less than 6 bytes for each added conversation
