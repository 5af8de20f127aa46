"""Several texts at a time, held to each text alone and to a forward pass without the cache."""

import random

import pytest
import torch

import llmpy
from dist import UserError
from llmpy import inference, kv_cache
from llmpy.formats import huggingface
from llmpy.inference import Request
from tests import fake_cuda
from tests.editing import RELU, SMALL, written
from tests.helpers import build, pair
from tests.llamas import BATCH, VARIANTS
from train_gpt2 import Stored


def requests(seed):
    """Of every length on both sides of a window of 12. Two are equal, and some end at a token."""
    rng = random.Random(seed)
    prompts = [rng.choices(range(3, 80), k=length) for length in (1, 2, *rng.choices(range(1, 16), k=6))]
    ends = [None, lambda token: token % 7 == 0]
    return [Request(x, rng.randint(0, 20), i, rng.choice(ends)) for i, x in enumerate([*prompts, prompts[-1]])]


def without_a_cache(model, request, **how):
    model.k.chosen, chosen = {}, model.k.chosen
    [tokens] = inference.sample(model, [request], **how)
    model.k.chosen = chosen
    return tokens


@pytest.mark.parametrize("how", [{"temperature": 0}, {"top_p": 0.9, "repetition_penalty": 1.2}])
@pytest.mark.parametrize("name", ["gpt2", "tied", "ungrouped", *VARIANTS])
def test_each_row_is_what_it_would_be_alone(name, how, llamas, monkeypatch):
    monkeypatch.setattr(kv_cache, "_PROMPT_TOKENS", 24)
    if name == "gpt2":
        model, _ = pair()
    else:
        stored = huggingface.Source(str(llamas / name))
        model = build(stored.config, dtype="float64", stored=Stored(stored.open_weights()))
    for seed in range(2):
        expected = [without_a_cache(model, x, window=12, **how) for x in requests(seed)]
        assert inference.sample(model, requests(seed), window=12, **how) == expected
        assert len({len(x) for x in expected}) > 3


@pytest.mark.parametrize("name", ["tied", "llama3", "qwen3"])
def test_a_row_among_longer_and_shorter_ones_has_transformers_text(name, llamas):
    rows = [Request(BATCH[row, :length].tolist(), 30) for row, length in ((1, 12), (0, 5), (2, 1))]
    found = inference.sample(llmpy.load(llamas / name, device="cpu"), rows, temperature=0)
    assert found[1] == torch.load(llamas / name / "answers.pt")["greedy"]


def test_one_forward_pass_serves_all_rows_and_equal_prompts_are_read_once():
    model, rows = build(), []
    gelu = model.k.gelu_forward
    vars(model.k)["gelu_forward"] = counted = lambda x: rows.append(len(x)) or gelu(x)
    model.k.stands_for["gelu_forward"] = counted, ""
    inference.sample(model, [Request([1] * 7, 3), Request([1] * 7, 3), Request([2] * 6, 1), Request([3] * 2, 2)])
    assert rows[:: model.config.L] == [2 * 6, 1, 4, 3, 2]


def test_on_a_stand_in_gpu():
    with fake_cuda.gpu() as gpu:
        found = inference.sample(pair(dtype="float32", device=gpu)[0], requests(0), temperature=0)
    assert found == inference.sample(pair()[0], requests(0), temperature=0)


@pytest.mark.parametrize("edited", [False, True])
def test_generate_and_chat_take_lists(edited, tmp_path, capsys):
    model = llmpy.load("tiny", sequence_length=48, architecture=written(tmp_path, RELU) if edited else None, **SMALL)
    prompts, greedy = ["", "Once upon a time", "é"], {"count": 12, "temperature": 0}
    assert llmpy.generate(model, prompts, **greedy) == [llmpy.generate(model, x, **greedy) for x in prompts]
    assert llmpy.generate(model, []) == [] == llmpy.sample_answers(model, [], 5)
    first, second = llmpy.generate(model, ["a", "a"], 20, seed=3)
    assert second != first == llmpy.generate(model, "a", 20, seed=3)

    history = [{"role": role, "content": "12"} for role in ("user", "assistant", "user")]
    chats = [history, [{"role": "user", "content": "a"}], history[:2] * 2 + history]  # two outgrow the window
    assert llmpy.chat(model, chats, **greedy) == [llmpy.chat(model, x, **greedy) for x in chats]
    assert "3 of the 3 answers are cut off after 12 tokens" in capsys.readouterr().err
    with pytest.raises(UserError, match="the prompt is a int"):
        llmpy.generate(model, ["a", 1])
    with pytest.raises(UserError, match="nothing to answer"):
        llmpy.chat(model, [history, history[:2]])
