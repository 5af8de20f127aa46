"""Small models with chat templates, and transformers' results for them. python -m tests.chat_models FOLDER writes both.

Each template marks its answers with << and >>. Those become transformers' {% generation %} tags, from which it makes
its own mask. The model's files get the template without them, unless its name says "tags".
"""

import json
import sys
from pathlib import Path

import torch

import llmpy
from tests import published
from tests.llamas import in_float64


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


CHATS = [
    [user("Der Bär?"), assistant("Der Bär läuft über die Brücke.")],
    [{"role": "system", "content": "singen"}, user(" die Vögel\n"), assistant("12"), user("und?"), assistant("东京")],
    [user("Stunden"), assistant("groß"), user("groß"), assistant("und die Vögel singen"), user("ist"), assistant("!")],
]
_CHATML = """{% for m in messages %}
  {% if loop.first and m['role'] != 'system' %}{{ '<|im_start|>system\\nBär<|im_end|>\\n' }}{% endif %}
<|im_start|>{{ m['role'] }}
{% if m.role == 'assistant' %}<<{{ m.content }}<|im_end|>>>{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}
{%- endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
_INSTRUCT = (  # in the manner of Llama 2's: it trims, and has no generation prompt
    "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}{% continue %}{% endif %}"
    "{% if m.role == 'user' %}{{ bos_token + 'Die ' + m.content | trim + ' ist 21' }}"
    "{% else %}<<{{ ' ' + m.content.strip() + ' ' + eos_token }}>>{% endif %}{% endfor %}"
)
_TRAILING_END = _CHATML.replace("assistant\\n' }}{% endif %}", "assistant\\n' }}{% else %}{{ eos_token }}{% endif %}")


def _chatml_tokens():
    return published.byte_level(("<|endoftext|>", "<|im_start|>", "<|im_end|>"))


_AS_WRITTEN = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
MODELS = {  # whether it is a Llama, its tokenizer, that tokenizer's settings, and its template
    "gpt2": (False, _chatml_tokens, {"eos_token": "<|im_end|>"}, _CHATML),
    "gpt2_with_tags": (False, _chatml_tokens, {}, _TRAILING_END),  # end-of-text is not the token that ends an answer
    "llama": (True, published.llama_like, _AS_WRITTEN, _INSTRUCT),
}


def build(folder, is_llama, make_tokenizer, settings, marked, transformers):
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    shape = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 32, "max_position_embeddings": 256}
    shape |= {"vocab_size": tokenizer.get_vocab_size(), "bos_token_id": None, "eos_token_id": None}
    more = {"model_type": "llama", "num_key_value_heads": 2, "intermediate_size": 40}
    config = transformers.AutoConfig.for_model(**shape | (more if is_llama else {"model_type": "gpt2"}))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for p in model.parameters():
        p.data += 0.2 * torch.randn_like(p)
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 9.0, "repetition_penalty": 9.0}')
    tokenizer.save(str(folder / "tokenizer.json"))
    tagged = marked.replace("|>>>", "|>{% endgeneration %}").replace(">>", "{% endgeneration %}")
    tagged = tagged.replace("<<", "{% generation %}")
    if "tags" in folder.name:
        settings = settings | {"chat_template": [{"name": "default", "template": tagged}]}
    else:
        settings = settings | {
            "chat_template": tagged.replace("{% generation %}", "").replace("{% endgeneration %}", "")
        }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    how = {"chat_template": tagged, "return_assistant_tokens_mask": True, "padding": True, "return_tensors": "pt"}
    tokenizer.padding_side = "right"
    batch = tokenizer.apply_chat_template(CHATS, **how)
    ids, mask = batch["input_ids"], batch["assistant_masks"].bool()
    labels = ids.masked_fill(~mask, -100)
    found = {"ids": ids, "mask": mask, "prompts": tokenizer.apply_chat_template(
        [chat[:-1] for chat in CHATS], add_generation_prompt=True
    )["input_ids"]}  # fmt: skip

    model = in_float64(model) if is_llama else model.double()
    output = model(ids, attention_mask=batch["attention_mask"], labels=labels)
    found["loss in float32"] = output.loss.item()  # transformers rounds the logits to float32 for its own loss
    loss = torch.nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    loss.backward()
    found |= {"loss": loss.item(), "gradients": {name: p.grad for name, p in model.named_parameters()}}
    penalized = model.generate(ids[:1, :5], max_new_tokens=30, do_sample=False, repetition_penalty=1.3)
    torch.save(found | {"penalized": penalized[0, 5:].tolist()}, folder / "answers.pt")


def kept_by_top_p(transformers):
    """Logits, and the tokens that transformers keeps after the temperature, top-k and top-p."""
    for seed, top_p in enumerate([0.0, 0.3, 0.6, 0.9, 0.99]):
        logits = torch.randn(1, 12, generator=torch.Generator().manual_seed(seed)).double()
        kept = transformers.TopKLogitsWarper(8)(None, transformers.TemperatureLogitsWarper(0.7)(None, logits))
        yield logits[0], top_p, transformers.TopPLogitsWarper(top_p)(None, kept)[0].softmax(0)


if __name__ == "__main__":
    library = llmpy.import_transformers()
    for name, how in MODELS.items():
        build(Path(sys.argv[1]) / name, *how, library)
    torch.save(list(kept_by_top_p(library)), Path(sys.argv[1]) / "top_p.pt")
