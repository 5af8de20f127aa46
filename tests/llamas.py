"""Small Llamas made by transformers, with its answers for them. python -m tests.llamas FOLDER writes both."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import pre_tokenizers

import llmpy
import train_gpt2
from llmpy.formats import huggingface
from tests import published
from tests.helpers import tensors

TEXT = " " + published.TEXT + " In  1999,\n\n3 </s> Bären"
BATCH = torch.randint(3, 80, (3, 12), generator=torch.Generator().manual_seed(0))


def with_digits():
    """As SmolLM2's."""
    tokenizer = published.byte_level()
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


SENTENCEPIECE = {"tokenizer_class": "LlamaTokenizer", "unk_token": "<s>"}
MODELS = {  # the fields of its config, its tokenizer, and that tokenizer's settings
    "tied": ({"tie_word_embeddings": True, "rope_theta": 300.0}, with_digits, {"tokenizer_class": "GPT2Tokenizer"}),
    "untied": ({"rms_norm_eps": 1e-2}, published.llama_like, SENTENCEPIECE),
    "ungrouped": ({"num_key_value_heads": 6}, published.llama_like, SENTENCEPIECE | {"legacy": True}),
    "one_group": ({"num_key_value_heads": 1}, published.byte_level, {"tokenizer_class": "LlamaTokenizerFast"}),
    "no_class": ({}, published.llama_like, {}),
}
_SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {  # with these numbers, scaled RoPE keeps one speed, mixes two and divides the others
    "llama3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 50.0, **_SCALING}, "head_dim": 16},
    "mistral": {"model_type": "mistral", "head_dim": 4, "sliding_window": None},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "rms_norm_eps": 1e-2},
}
MODELS |= {name: (fields, published.byte_level, {"eos_token": "<|endoftext|>"}) for name, fields in VARIANTS.items()}


def in_float64(model):
    """transformers computes RMSNorm and RoPE's angles in float32, whatever the model's dtype."""
    config = model.config
    for module in model.double().modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = lambda x, w=module.weight: F.rms_norm(x, w.shape, w, config.rms_norm_eps)
    rope, hs = config.rope_parameters, model.model.layers[0].self_attn.head_dim
    speeds = rope["rope_theta"] ** -(torch.arange(0, hs, 2).double() / hs)
    if rope["rope_type"] == "llama3":
        factor, low, high, context = map(rope.get, _SCALING)
        turns = speeds.numpy() * context / (2 * np.pi)
        speeds = speeds * torch.from_numpy(np.interp(turns, [low, high], [1 / factor, 1]))

    def cos_and_sin(x, position_ids):
        angle = position_ids[..., None] * speeds.repeat(2)
        return angle.cos(), angle.sin()

    model.model.rotary_emb.forward = cos_and_sin
    return model


def gradients(model):
    model.zero_grad()
    loss = F.cross_entropy(model(BATCH[:, :-1]).logits.flatten(0, 1), BATCH[:, 1:].flatten(), reduction="sum")
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad.clone() for name, p in model.named_parameters()}


def worst_error(model, expected):
    """Of the loss and of each weight's gradient, relative to that tensor's size."""
    model.store.zero_gradients()
    loss, _ = train_gpt2.forward_backward(model, BATCH)
    ours = {"loss": loss}
    for (l, name), x in tensors(model, "grad").items():
        ours[huggingface.stored_name(model.config, l, name)] = huggingface.as_stored(model.config, name, x)
    assert ours.keys() == expected.keys()
    return max(((ours[name] - x).norm() / x.norm()).item() for name, x in expected.items())


def build(folder, fields, make_tokenizer, settings, transformers):
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    shape = {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 48}
    shape |= {"intermediate_size": 40, "max_position_embeddings": 64, "vocab_size": tokenizer.get_vocab_size()}
    config = transformers.AutoConfig.for_model(**{"model_type": "llama"} | shape | fields, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for p in model.parameters():
        p.data += 0.2 * torch.randn_like(p)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    greedy = model.generate(BATCH[:1, :5], max_new_tokens=30, do_sample=False)[0, 5:].tolist()
    found = {"ids": tokenizer.encode(TEXT).ids, "greedy": greedy, "as it is": gradients(model.double())}
    torch.save(found | {"float64": gradients(in_float64(model))}, folder / "answers.pt")


if __name__ == "__main__":
    library = llmpy.import_transformers()
    for name, how in MODELS.items():
        build(Path(sys.argv[1]) / name, *how, library)
