"""--chat 1, llmpy.chat, the sampling flags, and handing a chat model to transformers."""

import io
import json
import sys

import pytest
import torch

import llmpy
from llmpy import inference
from llmpy.tokenizer import Tokenizer, Turn
from tests.chat_models import MODELS, assistant, user
from tests.helpers import build, json_lines, refusal, run, sampled, train, with_transformers
from train_gpt2 import Config

# The second answer depends on the first question
CHATS = [[user(x), assistant(f"{x}é"), user("?"), assistant(2 * x)] for x in "ab"]
OPTIONS = "--loss_on answers --device cpu --batch_size 2 --learning_rate 0.01 --sample_every 0"


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talker")
    (folder / "a.jsonl").write_text(json_lines(CHATS))
    train(f"{OPTIONS} --input_text {folder / 'a.jsonl'} --n_layer 2 --n_embd 32 --num_iterations 250", folder / "run")
    return folder / "run"


def converse(options, typed, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8", newline="\n"))
    capsys.readouterr()
    return run(f"--chat 1 --device cpu --temperature 0 {options}"), *capsys.readouterr()


def test_a_conversation_from_a_pipe(talker, monkeypatch, capsys):
    for typed, expected in (b"a\n?\n", "aé\naa\n"), (b"\xef\xbb\xbfb\r\n\r\n?", "bé\nbb\n"), (b"", ""):
        status, out, err = converse(f"--model {talker}", typed, monkeypatch, capsys)
        assert (status, out) == (0, expected) and "warning" not in err
    status, _, err = converse(f"--model {talker}", b"caf\xe9\n", monkeypatch, capsys)
    assert status == 1 and "the input is not utf-8 text" in err
    status, out, err = converse(f"--model {talker} --sample_tokens 2", b"a\n", monkeypatch, capsys)
    assert out == "a\n" and "cut off after 2 tokens" in err


def test_an_answer_is_shown_as_it_is_written(talker):
    model, pieces = llmpy.load(talker, device="cpu"), []
    how = {"window": model.window, "temperature": 0, "seed": 0}
    [answer] = inference.answers(model, model.template, [[Turn("user", "a")]], 9, None, show=pieces.append, **how)
    assert answer.text == "aé" and pieces == ["a", "", "é"]


def test_the_oldest_turns_leave_only_when_the_window_is_full(monkeypatch, capsys):
    seen = []

    def last_logits(model, rows):
        [tokens] = rows
        seen.append(Tokenizer("bytes").decode(tokens).replace("<|endoftext|>", "|").replace(":\n", ":"))
        assert len(tokens) <= 60
        return torch.eye(257)[None, ord("x")]

    monkeypatch.setattr(inference, "_last_logits", last_logits)
    model = build(Config(1, 1, 8, 257, 60), "--kernels plain")
    history = [{"role": "system", "content": "s"}, user("1"), assistant("a"), user("2"), assistant("b"), user("3")]
    assert llmpy.chat(model, history, 12, temperature=0) == "x" * 12
    assert seen[:11] == ["system:s|user:2|assistant:b|user:3|assistant:" + "x" * n for n in range(11)]
    assert seen[11:] == ["system:s|user:3|assistant:" + "x" * 11]
    llmpy.chat(model, [user("q" * 99)], 1)
    warnings = capsys.readouterr().err
    assert "the last 60 of the 117 tokens of this question" in warnings and "no chat template" in warnings


def test_the_prompt_is_the_system_message(talker, monkeypatch, capsys):
    asked = []
    found = [inference.Answer([], [], "b")]
    monkeypatch.setattr(inference, "answers", lambda model, _, chats, *a, **how: asked.append(list(*chats)) or found)
    converse(f"--model {talker} --prompt s", b"a\nc\n", monkeypatch, capsys)
    assert asked[1] == [Turn("system", "s"), Turn("user", "a"), Turn("assistant", "b"), Turn("user", "c")]


def test_refusals(talker, capsys):
    for flag in "--input_text README.md", "--epochs 1", "--num_samples 2":
        assert "cannot be used together" in refusal(f"--model {talker} --chat 1 {flag}", capsys)
    assert f"with --model {talker}" in refusal(f"--output_dir {talker} --chat 1", capsys)
    assert (
        run(f"--model {talker} --inference_only 1 --sample_tokens 1") == 0 and "use --chat 1" in capsys.readouterr().err
    )
    model = llmpy.load(talker, device="cpu")
    for messages, message in (
        ("a", "as a list"),
        ([], "as a list"),
        (CHATS[0], "nothing to"),
        ([{}], "message 1 has no"),
    ):
        with pytest.raises(llmpy.UserError, match=message):
            llmpy.chat(model, messages)


def test_an_export_gives_our_answers_in_the_pipeline(talker, chat_models, tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines({"prompt": x, "completion": f"die {x}"} for x in ("Bär", "Vögel")))
    questions = {"bytes": [CHATS[0][:1], CHATS[1][:3]]}
    models = {"bytes": llmpy.load(talker, device="cpu")}
    runs = {name: {"model": chat_models / name} for name in MODELS}
    runs["text"] = {"model": chat_models / "gpt2", "text_template": "Der {prompt} ist {completion}"}
    for name, flags in runs.items():
        flags |= {"input_text": tmp_path / "a.jsonl", "loss_on": "answers", "batch_size": 2, "learning_rate": 0.01}
        models[name] = llmpy.train(**flags, device="cpu", num_iterations=40, sample_every=0)
        questions[name] = [[user("Bär")], [user("Vögel")]]
    for name, model in models.items():
        llmpy.export(model, tmp_path / name)
    theirs = with_transformers(tmp_path, f"""
result = {{}}
for name, chats in {questions}.items():
    pipeline = transformers.pipeline("text-generation", name)
    result[name] = [pipeline(chat)[0]["generated_text"][-1]["content"] for chat in chats]
""")  # fmt: skip
    for name, model in models.items():
        for one in model, llmpy.load(tmp_path / name, device="cpu"):
            assert [llmpy.chat(one, x, temperature=0) for x in questions[name]] == theirs[name], name
        assert [x.strip(" .") for x in theirs[name]] == (["aé", "bb"] if name == "bytes" else ["die Bär", "die Vögel"])
    settings = json.loads((tmp_path / "text/tokenizer_config.json").read_text())
    assert settings["chat_template"] == (tmp_path / "text/chat_template.jinja").read_text()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_repetition_penalty_is_transformers(name, chat_models):
    model, expected = llmpy.load(chat_models / name, device="cpu"), torch.load(chat_models / name / "answers.pt")
    how = model, expected["ids"][0, :5].tolist(), 30
    penalized = inference.next_tokens(*how, temperature=0, repetition_penalty=1.3)
    assert penalized == expected["penalized"] != inference.next_tokens(*how, temperature=0)


def test_top_p_is_transformers(chat_models, monkeypatch):
    drawn_from = []
    monkeypatch.setattr(torch, "multinomial", lambda probs, *_, **__: drawn_from.append(probs) or 0)
    for logits, top_p, expected in torch.load(chat_models / "top_p.pt"):
        inference.Sampling(temperature=0.7, top_k=8, top_p=top_p).pick(logits, [], None)
        torch.testing.assert_close(drawn_from[-1] / drawn_from[-1].sum(), expected)


def test_both_flags_reach_every_kind_of_sampling(chat_models, monkeypatch, capsys):
    model, options = (
        llmpy.load(chat_models / "gpt2", device="cpu"),
        f"--model {chat_models / 'gpt2'} --sample_tokens 20",
    )

    def texts(**how):
        flags = options + "".join(f" --{name} {value}" for name, value in how.items())
        printed = [sampled(f"{flags} --prompt Der {more}", capsys) for more in ("", "--loss_on answers")]
        printed += [converse(flags, b"Der\n", monkeypatch, capsys)[1]]
        return [*printed, llmpy.generate(model, "Der", 20, **how), llmpy.chat(model, [user("Der")], 20, **how)]

    greedy = texts(temperature=0)
    assert texts(temperature=2, top_p=0.001) == greedy
    assert all(a != b for a, b in zip(texts(temperature=0, repetition_penalty=9), greedy))
