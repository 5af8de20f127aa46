"""dev.train_tokenizer, and the script that goes from a text to a GGUF file."""

import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

import llmpy
from dev import prepare_data, train_tokenizer
from llmpy.tokenizer import ChatTemplate, Turn, load_tokenizer
from tests.chat_models import assistant, user
from tests.helpers import BOOK, ROOT, SMALL, as_table, json_lines, metrics, refusal, train, with_transformers


def trained(inputs, folder, options="--size 280"):
    assert train_tokenizer.main(f"{inputs} --output {folder} {options}".split()) == 0
    return load_tokenizer(str(folder))


def test_it_has_the_size_spells_any_text_and_is_the_same_in_transformers(tmp_path):
    (tmp_path / "a.txt").write_text(BOOK, "utf-8")
    tokenizer, text = trained(tmp_path / "a.txt", tmp_path / "t"), " The café\r\n\0 was 🙂 quiet  . 12"
    assert tokenizer.size == 280 and tokenizer.decode(ids := tokenizer.encode(text).tolist()) == text
    assert len(tokenizer.encode(" very")) == 1 and tokenizer.decode([tokenizer.eot]) == "<|endoftext|>"
    template = ChatTemplate(tokenizer)
    assert template.is_own and template.stop == "<|im_end|>"
    assert [ids, template.prompt([Turn("user", "Hi")])] == with_transformers(
        tmp_path,
        "t = transformers.AutoTokenizer.from_pretrained('t')\n"
        f"result = t({text!r}).input_ids, t.apply_chat_template({[user('Hi')]}, add_generation_prompt=True).input_ids",
    )


def test_it_reads_the_text_of_records_and_chats_and_no_held_out_file(tmp_path, capsys):
    (data := tmp_path / "data").mkdir()
    (data / "train.csv").write_text(as_table([{"label": "spam", "text": "ferry<|endoftext|>"}] * 9), "utf-16")
    (data / "test.csv").write_text(as_table([{"text": "secret"}] * 99))
    (tmp_path / "a.jsonl").write_text(json_lines([{"messages": [user("tide"), assistant("noon")]}] * 9))
    vocab = trained(f"{data} {tmp_path / 'a.jsonl'}", tmp_path / "t", "--size 999").vocab
    assert (
        vocab.keys() >= {"ferry", "tide", "noon", "assistant"} and "for 999, give more text" in capsys.readouterr().err
    )
    assert not vocab.keys() & {"spam", "secret", "content", "endoftext"}


def test_it_stops_at_max_characters(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("ferry " * 10 + "secret " * 99)
    vocab = trained(tmp_path / "a.txt", tmp_path / "t", "--size 999 --max_characters 60").vocab
    assert "Ġferry" in vocab and "Ġsecret" not in vocab and "first 60 characters" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options, message",
    [
        ("a.txt --size 258", "give 259 to 262144"),
        ("a.txt --size 262145", "give 259 to 262144"),
        ("a.txt --output .", "not an empty folder"),
        ("b.txt", "matches no file"),
        ("empty.txt", "there is no text"),
        ("a.txt latin.txt", "name its encoding"),
    ],
)
def test_refusals(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, content in {"a.txt": b"ferry", "empty.txt": b"", "latin.txt": "café au lait".encode("cp1252")}.items():
        Path(name).write_bytes(content)
    with pytest.raises(SystemExit, match="1"):
        train_tokenizer.main(f"--size 300 --output t {options}".split())
    assert message in capsys.readouterr().err and not Path("t").exists()


def test_shards_of_a_larger_tokenizer_are_refused_though_their_ids_fit(tmp_path, capsys):
    (tmp_path / "a.txt").write_text(BOOK, "utf-8")
    (tmp_path / "b.txt").write_text("xyz" * 999)
    small, large = (trained(tmp_path / "a.txt", tmp_path / f"{n}", f"--size {n}").name for n in (280, 282))
    train(f"{SMALL} --tokenizer {small} --input_text {tmp_path / 'a.txt'} --num_iterations 1", tmp_path / "run")
    assert prepare_data.main(f"{tmp_path}/b.txt --tokenizer {large} --output_dir {tmp_path}/s".split()) == 0
    assert "the shards were made with" in refusal(f"--model {tmp_path}/run --input_bin {tmp_path}/s", capsys)


def journey(text, out, **settings):
    env = os.environ | settings | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.run(["sh", "dev/journey.sh", text, out], cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_the_journey_refuses_bad_chats_before_it_pretrains(tmp_path):
    (text := tmp_path / "a.txt").write_text(BOOK, "utf-8")
    done = journey(text, tmp_path / "out", CHATS=str(text))
    assert done.returncode == 1 and "chats and" in done.stderr and not (tmp_path / "out/pretrained").exists()
    assert "delete it, or give another folder" in journey(text, tmp_path / "out").stderr


@pytest.mark.slow
def test_the_journey_ends_with_a_model_that_answers_and_stops(tmp_path):
    (tmp_path / "my book.txt").write_text(BOOK * 3, "utf-8")
    sizes = {"TOKENS": "500", "LAYERS": "1", "WIDTH": "32", "STEPS": "20", "CHAT_STEPS": "150"}
    done = journey(tmp_path / "my book.txt", out := tmp_path / "a b", **sizes)
    assert done.returncode == 0, done.stderr
    for run in "pretrained", "tuned":
        assert metrics(out / run, "val_loss")[-1] < 0.8 * metrics(out / run, "val_loss")[0]
    model = llmpy.load(out / "tuned", device="cpu")
    answer = llmpy.chat(model, [user("I need two tickets from Rome to Oslo on Monday.")], temperature=0)
    assert answer.startswith("Booked: ") and answer.endswith(" seats.")
    file = gguf.GGUFReader(out / "model.gguf")
    field = {name: x.contents() for name, x in file.fields.items()}
    assert field["tokenizer.ggml.tokens"][field["tokenizer.ggml.eos_token_id"]] == "<|im_end|>"
    assert field["tokenizer.chat_template"] == train_tokenizer.CHATML
    assert next(x.data for x in file.tensors if "embd" in x.name).tolist() == llmpy.weight(model, "wte")[:500].tolist()
