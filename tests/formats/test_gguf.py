"""GGUF files. transformers reads them back, and so undoes llama.cpp's layout by code that is not ours."""

import json
import sys

import gguf
import pytest
import tokenizers
import torch

import llmpy
import train_gpt2
from tests import published
from tests.chat_models import assistant, user
from tests.editing import RELU, written
from tests.helpers import SMALL, json_lines, on_ranks, refusal, run, train, with_transformers
from tests.llamas import BATCH


def exported(model, path, **flags):
    reader = gguf.GGUFReader(llmpy.export(model, path, **flags))
    fields = {name.removeprefix("tokenizer.").removeprefix("ggml."): x.contents() for name, x in reader.fields.items()}
    return fields, {x.name: torch.tensor(x.data) for x in reader.tensors}


def test_transformers_reads_back_the_same_loss(llamas, chat_models, tmp_path):
    folders = [llamas / "tied", llamas / "one_group", llamas / "qwen2", llamas / "qwen3", chat_models / "gpt2"]
    for i, folder in enumerate(folders):
        assert run(f"--model {folder} --export {tmp_path / f'{i}.gguf'}") == 0
    theirs = with_transformers(
        tmp_path,
        "transformers.modeling_utils.is_accelerate_available = lambda: True  # it asks for that, but does not use it\n"
        "more = {3: {'head_dim': 16}, 4: {'n_positions': 256}}  # it does not read these two from the file\n"
        f"x, load = torch.tensor({BATCH.tolist()}), transformers.AutoModelForCausalLM.from_pretrained\n"
        "result = [load('.', gguf_file=f'{i}.gguf', **more.get(i, {}))(x, labels=x).loss.item() for i in range(5)]",
    )
    ours = [train_gpt2.token_losses(llmpy.load(x, device="cpu"), BATCH).mean().item() for x in folders]
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_scaled_rope_and_a_head_size_of_its_own(llamas, tmp_path):
    fields, tensors = exported(llamas / "llama3", tmp_path / "a.gguf")
    [ratios] = with_transformers(
        tmp_path,
        f"m = transformers.AutoModelForCausalLM.from_pretrained('{llamas / 'llama3'}')\n"
        "result = [(50 ** -(torch.arange(8) / 8) / m.model.rotary_emb.inv_freq).tolist()]",
    )
    assert tensors["rope_freqs.weight"].tolist() == pytest.approx(ratios, rel=1e-5) and len({*map(round, ratios)}) > 2
    assert fields["llama.attention.key_length"] == fields["llama.rope.dimension_count"] == 16
    ours = llmpy.weight(llmpy.load(llamas / "llama3", device="cpu"), "kw", 1)
    assert tensors["blk.1.attn_k.weight"][16:20].equal(ours[[16, 24, 17, 25]])  # channel i beside channel i + hs / 2
    assert exported(llamas / "mistral", tmp_path / "b.gguf")[0]["general.architecture"] == "llama"


def test_a_tuned_model_brings_its_tokenizer_template_and_stop_token(chat_models, tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines([user(f"Bär {i}"), assistant("ja")] for i in range(20)))
    options = f"--input_text {tmp_path / 'a.jsonl'} --num_iterations 1 --device cpu --sample_every 0"
    train(f"{options} --n_layer 1 --batch_size 2", tmp_path / "bytes")
    fields, tensors = exported(tmp_path / "bytes", tmp_path / "bytes.gguf")
    assert (fields["model"], fields["pre"], fields["eos_token_id"]) == ("gpt2", "gpt-2", 256)
    assert fields["tokens"][32:34] == ["Ġ", "!"] and fields["token_type"] == [1] * 256 + [3]
    assert fields["merges"] and not any("".join(x.split()) in fields["tokens"] for x in fields["merges"])
    assert fields["chat_template"] == (tmp_path / "bytes/step_000001/chat_template.jinja").read_text()
    assert tensors["token_embd.weight"].shape == (257, 128) and not fields["add_bos_token"]

    fields, _ = exported(chat_models / "gpt2_with_tags", tmp_path / "a.gguf")  # its template also writes eos_token
    described = json.loads((chat_models / "gpt2_with_tags/tokenizer.json").read_text())["model"]
    assert [fields["tokens"][fields[f"{x}_token_id"]] for x in ("eos", "eot")] == ["<|endoftext|>", "<|im_end|>"]
    assert fields["merges"] == [" ".join(x) for x in described["merges"]]
    assert fields["tokens"] == sorted(described["vocab"], key=described["vocab"].get)


def test_each_kind_of_tokenizer_gets_its_rule(tmp_path):
    published.byte_level().save(str(tmp_path / "plain.json"))
    with_transformers(
        tmp_path,
        "bpe = json.load(open('plain.json'))['model']\n"
        "qwen = transformers.Qwen2Tokenizer(vocab=bpe['vocab'], merges=[*map(tuple, bpe['merges'])])\n"
        "qwen.add_tokens(['<think>'])\n"
        "qwen.save_pretrained('qwen')\n"
        "vocab = ['<unk>', '<s>', '</s>', *(f'<0x{i:02X}>' for i in range(256)), '▁', 'a', 'b', '▁a', 'ab']\n"
        "how = {'vocab': {x: i for i, x in enumerate(vocab)}, 'merges': [('a', 'b'), ('▁', 'a')]}\n"
        "result = transformers.LlamaTokenizer(**how, add_bos_token=True).save_pretrained('llama')",
    )

    def fields_with(name):
        model = llmpy.load("tiny", tokenizer=tmp_path / name, device="cpu", n_layer=1, config="V=320")
        return exported(model, tmp_path / f"{name}.gguf")[0]

    qwen, llama = fields_with("qwen"), fields_with("llama")
    assert qwen["pre"] == "qwen2" and qwen["token_type"][309:312] == [1, 4, 5] and len(qwen["tokens"]) == 320
    assert (llama["model"], llama["bos_token_id"], llama["eos_token_id"], llama["add_bos_token"]) == (
        "llama",
        1,
        2,
        True,
    )
    assert llama["scores"][263] > llama["scores"][262] and llama["token_type"][3:260] == [6] * 256 + [1]

    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "plain.json"))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.save(str(tmp_path / "lower.json"))
    published.unigram().save(str(tmp_path / "unigram.json"))
    for name, cause in ("lower.json", "Lowercase"), ("unigram.json", "Unigram"):
        with pytest.raises(llmpy.UserError, match=f"would give other ids.*{cause}"):
            fields_with(name)
    assert sorted(x.name for x in tmp_path.iterdir() if "gguf" in x.name) == ["llama.gguf", "qwen.gguf"]


def test_refusals_leave_nothing_behind(llamas, tokens, tmp_path, monkeypatch, capsys):
    (out := tmp_path / "out").mkdir()
    (out / "a.gguf").write_text("mine")
    assert "exists" in refusal(f"--model {llamas / 'tied'} --export {out / 'a.gguf'}", capsys)
    edited = f"--architecture {written(tmp_path, RELU)}"
    train(f"{tokens} {edited} --num_iterations 1", tmp_path / "edited")
    assert "edits to gelu_forward" in refusal(
        f"--model {tmp_path / 'edited'} {edited} --export {out / 'b.gguf'}", capsys
    )
    scaled = f"--model {llamas / 'qwen3'} --config rope_scaling=(8,1,4,32) --export {out / 'b.gguf'}"
    assert "rope_scaling" in refusal(scaled, capsys)
    model = llmpy.load(llamas / "tied", device="cpu")
    model.store.chunks[1].weights[0] = torch.nan
    with pytest.raises(llmpy.UserError, match="not finite"):
        llmpy.export(model, out / "b.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install gguf" in refusal(f"--model {llamas / 'tied'} --export {out / 'b.gguf'}", capsys)
    assert [x.read_text() for x in out.iterdir()] == ["mine"]


@pytest.mark.slow
def test_ranks_that_share_the_weights_write_the_same_file(tokens, tmp_path):
    options = f"{tokens.replace(SMALL, '')} --architecture qwen2 --num_iterations 2 --zero_stage 1 --dtype bfloat16"
    flags = dict(zip((x[2:] for x in options.split()[::2]), options.split()[1::2]), output_dir=str(tmp_path / "run"))
    script = f"import llmpy\nllmpy.export(llmpy.train(device='cpu', n_layer=1, **{flags}), '{tmp_path}/a/x.gguf')"
    on_ranks(2, str(written(tmp_path, script)), PYTHONPATH=".")
    assert (tmp_path / "a/x.gguf").read_bytes() == llmpy.export(tmp_path / "run", tmp_path / "x.gguf").read_bytes()
