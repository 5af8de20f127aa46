"""Builds small GPT-2s as people publish them, and asks transformers what each makes of a text.

python -m tests.published FOLDER builds them there. With further arguments, it only asks about those folders.
"""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import llmpy
import train_gpt2

CORPUS = "Der Bär läuft über die Brücke, und  die Vögel singen.\nÜbermorgen regnet's 12 Stunden!\n\n东京 ist groß. " * 9
TEXT = "\nDie Brücke ist groß, <sep> und der  Bär läuft.\n\nÜber 21 Vögel singen 东京! " * 3
MARKED = "Der</s>Bär<|endoftext|><s>"
T = 16


def trained(model, trainer, pre_tokenizer, decoder=None, normalizer=None):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder, tokenizer.normalizer = pre_tokenizer, decoder, normalizer
    tokenizer.train_from_iterator([CORPUS, TEXT], trainer)
    return tokenizer


def byte_level(special=("<|endoftext|>",), add_prefix_space=False):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=310, special_tokens=[*special], initial_alphabet=alphabet)
    return trained(models.BPE(), trainer, pre_tokenizers.ByteLevel(add_prefix_space), decoders.ByteLevel())


def word_pieces():
    trainer = trainers.WordPieceTrainer(vocab_size=90, special_tokens=["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
    pieces, splitter = models.WordPiece(unk_token="[UNK]"), pre_tokenizers.BertPreTokenizer()
    return trained(pieces, trainer, splitter, decoders.WordPiece(), normalizers.BertNormalizer(lowercase=False))


def unigram():
    trainer = trainers.UnigramTrainer(vocab_size=70, special_tokens=["<unk>", "<s>", "</s>"], unk_token="<unk>")
    return trained(models.Unigram(), trainer, pre_tokenizers.Metaspace(), decoders.Metaspace(), normalizers.NFKC())


def llama_like():
    """With no pre-tokenizer, so that a token may span words; and a mark at the start of every text."""
    marks = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["<s>", "</s>"], max_token_length=8)
    tokenizer = trained(models.BPE(), trainer, None, decoders.Metaspace(), marks)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def words():
    trainer = trainers.WordLevelTrainer(special_tokens=["[UNK]", "[EOS]"])
    return trained(models.WordLevel(unk_token="[UNK]"), trainer, pre_tokenizers.Whitespace())


def build(root, transformers):
    def model(name, V, settings=None, **config):
        torch.manual_seed(0)
        shape = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 32, "initializer_range": 0.3}
        config = transformers.GPT2Config(vocab_size=V, **shape | {"bos_token_id": None, "eos_token_id": None} | config)
        transformers.GPT2LMHeadModel(config).save_pretrained(root / name)
        if settings:
            (root / name / "tokenizer_config.json").write_text(json.dumps(settings))
        return root / name

    bpe, generic = byte_level(), {"tokenizer_class": "PreTrainedTokenizerFast"}
    bpe.save(str(model("only_tokenizer_json", 50257, eos_token_id=50256) / "tokenizer.json"))
    bpe.model.save(str(model("vocab_and_merges", 310)))
    bpe.model.save(str(model("prefix_space", 310, {"add_prefix_space": True})))
    bpe.model.save(str(model("bos", 311, {"add_bos_token": True, "bos_token": "<s>"})))
    bpe.model.save(str(folder := model("older_added_tokens", 312)))
    (folder / "added_tokens.json").write_text('{"<sep>": 310, "</s>": 311}')
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>", "lstrip": false}}')
    saved = transformers.AutoTokenizer.from_pretrained(root / "vocab_and_merges")
    saved.add_tokens([transformers.AddedToken("<sep>", lstrip=True, rstrip=True)])
    saved.add_special_tokens({"pad_token": "<pad>"})
    saved.backend_tokenizer.enable_truncation(5)
    saved.save_pretrained(model("saved_by_transformers", 311))  # with no row for <pad>, as often
    byte_level(["<s>", "</s>"]).save(str(model("marker_without_a_row", 310, eos_token_id=1) / "tokenizer.json"))
    byte_level(["<s>", "</s>"]).model.save(str(model("marker_in_the_padding", 384)))

    word_pieces().model.save(str(model("bert", 90, {"do_lower_case": False}, tokenizer_class="BertTokenizer")))
    transformers.AutoTokenizer.from_pretrained(root / "bert").save_pretrained(model("bert_saved", 90))
    unigram().save(str(model("unigram", 70, generic | {"eos_token": "</s>"}) / "tokenizer.json"))
    llama_like().save(str(model("llama_like", 90, generic) / "tokenizer.json"))
    words().save(str(model("words", 64, generic) / "tokenizer.json"))

    def copy(name):
        folder = shutil.copytree(root / "vocab_and_merges", root / name)
        weights = load_file(folder / "model.safetensors")
        (folder / "model.safetensors").unlink()
        return folder, weights

    for name, zipped in ("pickle", True), ("pickle_before_1_6", False):
        folder, weights = copy(name)
        weights |= {"lm_head.weight": weights["transformer.wte.weight"], "transformer.h.0.attn.bias": torch.ones(1)}
        torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    folder, weights = copy("pickles")
    places = {key: f"pytorch_model-{i % 2}.bin" for i, key in enumerate(weights)}
    for file in set(places.values()):
        torch.save({key: x for key, x in weights.items() if places[key] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    folder, weights = copy("only_the_head")
    weights["lm_head.weight"] = weights.pop("transformer.wte.weight")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = shutil.copytree(root / "vocab_and_merges", root / "other_name_for_heads") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_attention_heads": 4}))


def answers(folder, transformers):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    bare, whole = (tokenizer(TEXT, add_special_tokens=add).input_ids for add in (False, True))
    rows = torch.tensor(bare).unfold(0, T + 1, T)[:2].contiguous()
    found = {"bare": bare, "whole": whole, "loss": model(rows, labels=rows).loss.item()}
    found["marked"] = tokenizer(MARKED).input_ids
    greedy = tokenizer("Der Bär", add_special_tokens=False).input_ids
    greedy = whole[: whole.index(bare[0])] + greedy
    for _ in range(6):
        greedy.append(int(model(torch.tensor([greedy])).logits[0, -1, : len(tokenizer)].argmax()))
    return found | {"greedy": tokenizer.decode(greedy), "eos": [tokenizer.eos_token_id, model.config.eos_token_id]}


STEP = f"--device cpu --batch_size 2 --sequence_length {T} --sample_tokens 3"


def loss_of(model, ids):
    return train_gpt2.token_losses(model, torch.tensor(ids).unfold(0, T + 1, T)[:2]).mean().item()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def characters(folder):
    folder.mkdir(parents=True)
    itos = dict(enumerate(sorted(set(TEXT))))
    stoi = {c: i for i, c in itos.items()}
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(itos), "itos": itos, "stoi": stoi}))
    for name in "train", "val":
        np.array([stoi[c] for c in TEXT], np.uint16).tofile(folder / f"{name}.bin")
    return folder


if __name__ == "__main__":
    root, *folders = map(Path, sys.argv[1:])
    transformers = llmpy.import_transformers()
    torch.set_grad_enabled(False)
    if not folders:
        build(root, transformers)
    found = {folder.name: answers(folder, transformers) for folder in folders or root.iterdir()}
    (root / "answers.json").write_text(json.dumps(found))
