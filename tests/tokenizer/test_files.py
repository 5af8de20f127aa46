"""tokenizer.json decides the ids, documents get their marks once, and a model's files are carried as they are."""

import json
import shutil

import pytest
import sentencepiece
import tokenizers

import llmpy
from llmpy import hub
from llmpy.tokenizer import load_tokenizer, tokenizer_of_model
from tests import published
from tests.chat_models import CHATS
from tests.helpers import SMALL, json_lines, tokens_of, train


@pytest.mark.hub
def test_smollm2_gets_the_ids_of_its_own_file():
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "Steps:\n\n1. Boil  2 eggs"
    expected = tokenizers.Tokenizer.from_file(str(hub.fetch(name, "tokenizer.json"))).encode(text).ids
    assert tokenizer_of_model(name, name, {}, 49152).encode(text).tolist() == expected and 1116 in expected


@pytest.mark.parametrize("text", ["Der Bär", "<s>Der Bär", "Der Bär</s>", "<s>Der Bär </s>", "<s>Der Bär</s>\n"])
def test_a_llamas_document_has_one_start_and_one_end(text, tmp_path):
    published.llama_like().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.jsonl").write_text(json_lines([{"text": text}] * 2))
    ids = tokens_of(tmp_path / "a.jsonl", tokenizer=(tokenizer := load_tokenizer(str(tmp_path))))
    assert [i for i in ids if i < 2] == [0, 1, 0, 1] and ids[0] == 0 and tokenizer.encode_prompt(text).count(0) == 1


@pytest.mark.parametrize("text", ["Der Bär", "<|endoftext|>Der Bär", "Der Bär<|endoftext|>"])
def test_one_end_of_text_stands_between_two_documents(text, tmp_path):
    published.byte_level().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.jsonl").write_text(json_lines([{"text": text}] * 2))
    tokenizer = load_tokenizer(str(tmp_path))
    found = tokenizer.decode(tokens_of(tmp_path / "a.jsonl", tokenizer=tokenizer))
    assert found.removesuffix("<|endoftext|>") == "<|endoftext|>Der Bär" * 2


def test_a_chat_run_adds_only_the_template_and_the_stop_token(llamas, tmp_path):
    folder = shutil.copytree(llamas / "untied", tmp_path / "model")
    settings = {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True, "eos_token": "</s>"}
    settings["added_tokens_decoder"] = {"0": {"content": "<s>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=7))
    (folder / "tokenizer.model").write_bytes(b"not read")
    (tmp_path / "a.jsonl").write_text(json_lines([CHATS[0]] * 4))
    train(f"--model {folder} --input_text {tmp_path / 'a.jsonl'} --num_iterations 1 --device cpu", tmp_path / "run")
    for saved in tmp_path / "run/step_000001", llmpy.export(tmp_path / "run", tmp_path / "export"):
        for name in "tokenizer.json", "tokenizer_config.json", "tokenizer.model":
            assert (saved / name).read_bytes() == (folder / name).read_bytes()
        assert "</s>" in (saved / "chat_template.jinja").read_text()
        assert 1 in json.loads((saved / "generation_config.json").read_text())["eos_token_id"]


def test_a_bare_tokenizer_json_gives_transformers_4_no_token_types(tmp_path):
    published.byte_level().save(str(tmp_path / "mine.json"))
    saved = llmpy.export(llmpy.load(tokenizer=tmp_path / "mine.json", n_layer=1, device="cpu"), tmp_path / "out")
    assert json.loads((saved / "tokenizer_config.json").read_text())["model_input_names"] == [
        "input_ids",
        "attention_mask",
    ]
    assert (saved / "tokenizer.json").read_bytes() == (tmp_path / "mine.json").read_bytes()


def test_a_sentencepiece_file_is_converted_once(tmp_path, monkeypatch):
    (folder := tmp_path / "pieces").mkdir()
    how = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "normalization_rule_name": "identity"}
    lines = iter(published.CORPUS.split("\n"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=folder / "tokenizer", minloglevel=2, **how
    )
    (folder / "tokenizer_config.json").write_text('{"add_bos_token": true}')
    text = "Der Bär läuft über 3 Brücken 🙂"
    expected = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode(text)
    assert load_tokenizer(str(folder)).encode(text).tolist() == expected
    monkeypatch.setattr("llmpy.tokenizer.loading.subprocess", None)
    (tmp_path / "a.txt").write_text(published.CORPUS, "utf-8")
    train(f"{SMALL} --tokenizer {folder} --input_text {tmp_path / 'a.txt'} --num_iterations 1", tmp_path / "run")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    tokenizer = llmpy.load(tmp_path / "run", device="cpu").tokenizer
    assert tokenizer.encode(text).tolist() == expected and tokenizer.around_a_document() == ([1], [2])
