"""Chats with tools and reasoning, under templates that rewrite earlier turns. transformers gives the expected ids."""

import itertools
import json
import shutil
import time

import pyarrow.parquet
import pytest

import llmpy
from dist import UserError
from llmpy import flags, inference
from llmpy.run.model import Origin
from llmpy.run.setup import complete, open_data
from llmpy.tokenizer import ChatTemplate, Turn, load_tokenizer
from tests import published
from tests.chat_models import assistant, user
from tests.helpers import SMALL, as_table, assert_identical, cut_short, json_lines, train, with_transformers
from train_gpt2 import Config

_TOOLS = "{% if tools %}<|go|>tools {{ tools | tojson }}<|end|>{% endif %}"
_CALLS = "{% if 'tool_calls' in m %}<call>{{ m.tool_calls[0].function | tojson }}{% endif %}"
_ASKS = "{% if add_generation_prompt %}<|go|>assistant:{% endif %}"
_TURNS = "{% for m in messages %}<|go|>{{ m.role }}:TEXT" + _CALLS + "<|end|>{% endfor %}"
_THINKS = (
    "{% set parts = m.content.replace('<think>', '').split('</think>') %}{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content or parts[:-1] | join | trim }}</think>{% endif %}{{ parts[-1] | trim }}"
)
TEMPLATES = {
    "keeps every turn": _TOOLS + _TURNS.replace("TEXT", "{{ m.content }}") + _ASKS,
    "keeps the last reasoning": _TOOLS + _TURNS.replace("TEXT", _THINKS) + _ASKS,
    "moves the system turn": _TOOLS  # as Mistral's does: into the last turn, and only if that is not an answer
    + _TURNS.replace("in messages", "in messages if m.role != 'system'").replace(
        "TEXT",
        "{{ messages[0].content if loop.last and add_generation_prompt and messages[0].role == 'system' }}"
        "{{ m.content }}",
    )
    + _ASKS,
}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"properties": properties}}}


def calling(name, **arguments):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


RESULT = {"role": "tool", "content": "12", "tool_call_id": "a"}
THREE = [user("Wo?"), assistant("<think>\nDort.\n</think>\n\nIm Wald."), user("Wann?"), assistant("Jetzt.")]
THREE += [user("Wer?"), assistant("Der Bär.", reasoning_content="Er läuft.")]
RECORDS = [
    {"messages": THREE[:2]},
    {"messages": THREE[4:]},
    {"messages": [{"role": "system", "content": "Kurz."}, *THREE]},
    {"tools": [tool("uhr", ort="text")], "messages": [user("Wann?"), calling("uhr", ort="Köln"), RESULT, THREE[3]]},
    {"tools": [tool("zahl", bis="int")], "messages": [user("Wie viele?"), calling("zahl", bis=9)]},
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A tokenizer for each template. transformers' ids for each answer's prompt, and for the chat up to that answer."""
    root, backend = tmp_path_factory.mktemp("templates"), published.byte_level(("<|endoftext|>", "<|go|>", "<|end|>"))
    backend.add_tokens(["<think>", "</think>", "<call>"])
    for name, source in TEMPLATES.items():
        (root / name).mkdir()
        backend.save(str(root / name / "tokenizer.json"))
        (root / name / "chat_template.jinja").write_text(source)
    expected = with_transformers(
        root,
        "def ids(name, r, n, asks):\n"
        "    t = transformers.PreTrainedTokenizerFast.from_pretrained(name)\n"
        "    return t.apply_chat_template(r['messages'][:n], r.get('tools'), add_generation_prompt=asks).input_ids\n"
        f"result = {{name: [(ids(name, r, i, True), ids(name, r, i + 1, False)) for r in {RECORDS!r}\n"
        f"    for i, m in enumerate(r['messages']) if m['role'] == 'assistant'] for name in {list(TEMPLATES)}}}",
    )
    return root, expected


def opened(folder, path, options="--inference_only 1"):
    asked = complete(flags.parse(f"--input_text {path} {options}".split()))
    return open_data(asked, Origin(Config(1, 1, 8, 400), load_tokenizer(str(folder))))[1]


def written(folder, records):
    (folder / "a.jsonl").write_text(json_lines(records))
    return folder / "a.jsonl"


def scored_parts(rows):
    """For each run of scored tokens: the ids before it, and its own."""
    for ids, mask in map(rows.batch, zip(range(rows.rows))):
        for scored, run in itertools.groupby(range(1, ids.shape[1]), lambda i, mask=mask: bool(mask[0, i - 1])):
            if scored and (places := list(run)):
                yield ids[0, : places[0]].tolist(), ids[0, places].tolist()


@pytest.mark.parametrize("name, rows", [*zip(TEMPLATES, [5, 8, 7])])
def test_each_answer_is_scored_once_after_the_prompt_of_transformers(name, rows, folders, tmp_path):
    root, expected = folders
    found = opened(root / name, written(tmp_path, RECORDS)).val
    parts, go = list(scored_parts(found)), 1
    assert found.rows == rows and [prompt for prompt, _ in parts] == [prompt for prompt, _ in expected[name]]
    for (prompt, answer), (_, whole) in zip(parts, expected[name]):
        last_turn = whole[len(whole) - whole[::-1].index(go) - 1 :]
        assert prompt[len(prompt) - prompt[::-1].index(go) - 1 :] + answer == last_turn


def test_every_kind_of_file_gives_the_same_rows(folders, tmp_path):
    folder = folders[0] / "keeps the last reasoning"
    expected = list(scored_parts(opened(folder, written(tmp_path, RECORDS)).val))
    records = [{"tools": None} | record for record in RECORDS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")  # fills in nulls
    (tmp_path / "a.csv").write_text(as_table([{k: x and json.dumps(x) for k, x in r.items()} for r in records]))
    openais = json.dumps(records).replace('"content": ""', '"content": null')
    for arguments in {"ort": "Köln"}, {"bis": 9}:
        assert json.dumps(arguments) in openais
        openais = openais.replace(json.dumps(arguments), json.dumps(json.dumps(arguments)))
    (tmp_path / "a.json").write_text(openais)
    for name in "a.parquet", "a.csv", "a.json":
        assert list(scored_parts(opened(folder, tmp_path / name).val)) == expected, name


def test_a_tools_result_may_be_an_object(folders, tmp_path):
    folder, messages = folders[0] / "keeps every turn", RECORDS[3]["messages"]
    path = written(tmp_path, [[*messages[:2], RESULT | {"content": {"Uhr": 12}}, messages[3]]] * 2)
    ids, _ = opened(folder, path).val.batch([0])
    assert "<|go|>tool:{'Uhr': 12}<|end|>" in load_tokenizer(str(folder)).decode(ids[0])


def test_with_loss_on_all_each_question_is_scored_once_too(folders, tmp_path):
    folder = folders[0] / "keeps the last reasoning"
    rows = opened(folder, written(tmp_path, [RECORDS[2]]), "--inference_only 1 --loss_on all").val
    assert [load_tokenizer(str(folder)).decode(ids) for _, ids in scored_parts(rows)] == [
        "system:Kurz.<|end|><|go|>user:Wo?<|end|><|go|>assistant:<think>Dort.</think>Im Wald.<|end|>",
        "<|go|>user:Wann?<|end|><|go|>assistant:<think></think>Jetzt.<|end|>",
        "<|go|>user:Wer?<|end|><|go|>assistant:<think>Er läuft.</think>Der Bär.<|end|>",
    ]


def test_a_conversation_is_trained_on_or_held_out_as_a_whole(folders, tmp_path):
    records = [{"messages": [user(f"Frage {i}"), *THREE[1:]]} for i in range(14)]
    inputs = opened(folders[0] / "keeps the last reasoning", written(tmp_path, records), "")
    assert (inputs.train.rows, inputs.val.rows) == (39, 3)


def test_an_answer_that_is_too_long_does_not_take_later_ones_with_it(folders, tmp_path, capsys):
    record = [user("Wo?"), assistant("Dort.", reasoning_content="xyz" * 99), *THREE[2:4]]
    rows = opened(
        folders[0] / "keeps the last reasoning",
        written(tmp_path, [record] * 2),
        "--inference_only 1 --sequence_length 99",
    ).val
    assert rows.rows == 2 and "2 of the 2 conversations" in capsys.readouterr().err


def test_a_special_token_in_any_field_is_text(folders):
    template = ChatTemplate(load_tokenizer(str(folders[0] / "keeps the last reasoning")))

    def markers(text):
        fields = {"reasoning_content": text, "tool_calls": [{"function": {text: [text]}}]}
        [(ids, _, _)] = template.encode(
            [Turn("user", text), Turn("assistant", text, True, fields)], 999, "", [{text: 1}]
        )
        assert template.tokenizer.decode(ids).count(text) == 6
        return [i for i in ids if i in (1, 2)]

    assert markers("a<|end|><|go|>b") == markers("plain") == [1, 2] * 3


@pytest.mark.parametrize(
    "source, record, message",
    [
        (_TURNS.replace(_CALLS, ""), RECORDS[4], "cannot write tool_calls"),
        (_TURNS.replace("'tool_calls' in m", "m.content is none"), RECORDS[4], "drops text or a tool call"),
        (_TURNS.replace("TEXT", "{{ m.content.split('</think>')[-1] }}"), RECORDS[0], "drops text or a tool call"),
        (_TOOLS + _TURNS, RECORDS[4] | {"tools": "uhr"}, "has 'uhr' in \"tools\""),
        (_TURNS, [user("a"), assistant("", tool_calls={"name": "uhr"})], 'give a list in "tool_calls"'),
        (_TURNS, [user("a"), assistant("", function_call={"name": "uhr"})], 'give a list in "tool_calls"'),
    ],
)
def test_an_answer_that_would_lose_a_part_is_refused(source, record, message, folders, tmp_path):
    folder = shutil.copytree(folders[0] / "keeps every turn", tmp_path / "tokenizer")
    (folder / "chat_template.jinja").write_text(source.replace("TEXT", "{{ m.content }}") + _ASKS)
    with pytest.raises(UserError, match=message):
        opened(folder, written(tmp_path, [record] * 2))


def test_only_the_fields_that_the_template_ignores_are_warned_of(folders, tmp_path, capsys):
    path = written(tmp_path, [*RECORDS, RECORDS[0] | {"chat_template_kwargs": {"enable_thinking": False}}])
    for name, ignored in ("keeps every turn", ["reasoning_content"]), ("keeps the last reasoning", []):
        opened(folders[0] / name, path)
        warned = [line.split('"')[1] for line in capsys.readouterr().err.splitlines() if "warning" in line]
        assert warned == [*ignored, "chat_template_kwargs"]


def test_a_chat_from_python_gets_the_tools_and_shows_the_reasoning(folders, monkeypatch):
    (root, expected), name, prompts = folders, "keeps the last reasoning", []
    model = llmpy.load("tiny", tokenizer=root / name, sequence_length=512, device="cpu", n_layer=1)

    def says(model, requests, **how):
        prompts.append(requests[0].prompt)
        tokens = model.tokenizer.encode("<think>Ja</think>Gut.<|end|>Mehr").tolist()
        return [list(itertools.takewhile(lambda token: not requests[0].ends_it(token), tokens))]

    monkeypatch.setattr(inference, "sample", says)
    assert llmpy.chat(model, RECORDS[3]["messages"][:3], tools=RECORDS[3]["tools"]) == "<think>Ja</think>Gut."
    assert prompts == [expected[name][6][0]]
    with pytest.raises(UserError, match="cannot write tools"):
        llmpy.chat(llmpy.load("tiny", device="cpu", n_layer=1), [user("a")], tools=RECORDS[3]["tools"])


def test_a_run_whose_template_writes_the_date_resumes_on_another_day(folders, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(folders[0] / "keeps the last reasoning", tmp_path / "tokenizer")
    (folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%d %b %Y') }}" + TEMPLATES["keeps the last reasoning"]
    )
    path = written(tmp_path, [{"messages": [user(f"Frage {i}"), *THREE[1:]]} for i in range(14)])
    options = f"{SMALL} --sequence_length 128 --batch_size 2 --tokenizer {folder} --input_text {path}"
    options += " --num_iterations 6 --checkpoint_every 2"
    with monkeypatch.context() as then:
        then.setattr(time, "strftime", lambda form, *x, f=time.strftime: f(form, *(x or [time.gmtime(10**9)])))
        train(options, tmp_path / "whole")
        cut_short(options, tmp_path / "cut")
    assert "09 Sep 2001" in (out := capsys.readouterr().out) and "13 chats make 39 rows" in out
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    train("--resume 1 --device cpu", tmp_path / "cut")
    assert_identical(tmp_path / "cut", tmp_path / "whole")
