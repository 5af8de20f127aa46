"""Sampling and HellaSwag."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch

import llmpy
from llmpy import inference
from llmpy.tokenizer import HFTokenizer, Tokenizer
from tests.helpers import CONFIG, job, metrics, pair, patterned, refusal, run, sampled, train, with_transformers

# Written, and labelled, by a model for this test.
EXAMPLES = [
    ("A man fills a kettle at the sink. He", ["puts it on the stove.", "rides it to work.", "is", "mails the sea."], 0),
    ("The dog sees the ball and", ["files its taxes", "runs after it", "of the the", "turns into a café"], "1"),
    ("She opens her umbrella because", ["potato", "the chairs vote", "seven is loud", "it has begun to rain."], 3),
]


@pytest.fixture
def hellaswag(tmp_path):
    lines = [json.dumps({"ctx": ctx, "endings": endings, "label": label}) for ctx, endings, label in EXAMPLES]
    (tmp_path / "hellaswag.jsonl").write_text("\n".join(lines))
    return tmp_path / "hellaswag.jsonl"


@pytest.mark.parametrize("length", [1, 5, 11, 12, 30])
def test_the_cache_gives_what_a_full_forward_pass_would(length):
    model, reference = pair()
    tokens = patterned(length).tolist()
    ours = inference.next_tokens(model, tokens, 20, temperature=0)
    start = max(0, length - 12)
    for token in ours:
        start = start if len(tokens) - start <= 12 else len(tokens) - 9  # a full context slides by a quarter
        assert token == reference.logits(torch.tensor([tokens[start:]]))[0, -1].argmax()
        tokens.append(token)


def test_temperature_and_top_k_give_the_right_distribution():
    logits, generator = torch.tensor([0.0, 2.0, 1.0, -1.0]).double(), torch.Generator().manual_seed(0)
    sampling = inference.Sampling(temperature=2.0, top_k=3)
    shares = np.bincount([sampling.pick(logits, [], generator) for _ in range(4000)], minlength=4) / 4000
    assert shares[:3] == pytest.approx((logits[:3] / 2).softmax(0).numpy(), abs=0.03) and shares[3] == 0


def test_padding_is_never_sampled():
    model, _ = pair()
    assert max(inference.next_tokens(model, [1], 100, temperature=100)) < CONFIG.V


def test_sampling_from_a_run_needs_only_its_weights(tokens, tmp_path, capsys):
    train(f"{tokens} --num_iterations 2", tmp_path / "run")
    for path in tmp_path / "train.bin", *tmp_path.glob("run/*/optimizer*"), *tmp_path.glob("run/*/state.json"):
        path.unlink()
    options = f"--model {tmp_path / 'run'} --prompt 'a long prompt' --sample_tokens 30"
    first, again, other = (sampled(f"{options} --seed {seed}", capsys) for seed in (1, 1, 2))
    assert first == again != other and first.startswith("a long prompt")


def test_hellaswag_on_any_ranks_and_batch_size(tokens, hellaswag, tmp_path):
    train(f"{tokens} --num_iterations 2 --hellaswag {hellaswag}", tmp_path / "run")
    during = metrics(tmp_path / "run", "hellaswag")
    alone = f"--model {tmp_path / 'run'} --inference_only 1 --device cpu --hellaswag {hellaswag}"
    job(3, "scores", *(f"{alone} --batch_size {B} --output_dir {tmp_path / str(B)}" for B in (1, 3, 50)))
    assert len(during) == 2 and all(metrics(tmp_path / str(B), "hellaswag") == during[1:] for B in (1, 3, 50))


def test_hellaswag_without_labels(tokens, tmp_path, capsys):
    (tmp_path / "test.jsonl").write_text('{"ctx": "a", "endings": ["a", "b", "c", "d"]}')
    assert "test.jsonl, line 1 needs" in refusal(f"{tokens} --hellaswag {tmp_path / 'test.jsonl'}", capsys)


@pytest.mark.hub
@pytest.mark.slow
def test_against_transformers(tokens, hellaswag, tmp_path, capsys):
    """Greedy text and HellaSwag scores from GPT-2, and our checkpoints as transformers opens them."""
    for name in "bytes", "gpt2":
        options = f"{tokens} --tokenizer {name} --num_iterations 5 --learning_rate 0.02 --val_max_steps 1"
        train(options, tmp_path / name)
    text, scores, losses = with_transformers(
        tmp_path,
        f"""
tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2/step_000005")
gpt2 = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
ids = gpt2.generate(**tokenizer("The capital of France", return_tensors="pt"), max_new_tokens=24, do_sample=False)
scores, losses = [], []
for ctx, endings, _ in {EXAMPLES!a}:
    for ending in endings:
        start, end = tokenizer(ctx).input_ids, tokenizer(" " + ending).input_ids
        scores.append(gpt2(torch.tensor([start + end]), labels=torch.tensor([[-100] * len(start) + end])).loss.item())
rows = torch.tensor({patterned(500).tolist()}).unfold(0, 9, 8)[:12].contiguous()
for name in "bytes", "gpt2":
    model, info = transformers.AutoModelForCausalLM.from_pretrained(name + "/step_000005", output_loading_info=True)
    assert not any(info.values()), info
    losses.append(model(rows, labels=rows).loss.item())
result = tokenizer.decode(ids[0]), scores, losses
""",
    )
    assert [metrics(tmp_path / name, "val_loss")[-1] for name in ("bytes", "gpt2")] == pytest.approx(losses, abs=1e-5)
    assert sampled("--model gpt2 --prompt 'The capital of France' --temperature 0 --sample_tokens 24", capsys) == text
    model = llmpy.load("gpt2", device="cpu", inference_only=1)
    assert llmpy.generate(model, "The capital of France", 24, temperature=0) == text
    examples = inference.read_hellaswag(hellaswag, "utf-8", Tokenizer("gpt2"), model.config)
    assert examples.scores(model, 5).flatten().tolist() == pytest.approx(scores, abs=1e-3)
    right = np.reshape(scores, (3, 4)).argmin(1) == [0, 1, 3]
    assert examples.accuracy(model, 12) == right.mean() > 0


def samples(options, capsys):
    capsys.readouterr()
    assert run(f"--inference_only 1 --device cpu {options}") == 0
    out, err = capsys.readouterr()
    found = re.findall(r"--- sample ---\n(.*?)\n--------------\n", out, re.S)
    assert out == "".join(f"--- sample ---\n{x}\n--------------\n" for x in found) and "parameters" in err
    return found


def test_a_sample_can_stop_at_the_end_of_its_document(reciter, capsys):
    options = f"--model {reciter / 'run'} --temperature 0 --sample_tokens 8"
    assert samples(f"{options} --prompt 'Q:\na'", capsys) == ["Q:\nabcdef<|endoftext|>Q:"]
    assert samples(f"{options} --prompt 'Q:\na' --stop_at_end 1", capsys) == ["Q:\nabcdef"]
    assert samples(f"{options} --prompt 'ef<|endoftext|>' --stop_at_end 1", capsys) == ["ef<|endoftext|>Q:\nabcde"]
    model = llmpy.load(reciter / "run", device="cpu")
    assert llmpy.generate(model, "", 50, temperature=0, stop_at_end=True) == "Q:\nabcdef"
    assert run(f"{options} --inference_only 1 --prompt 'Q:\\n'") == 0 and "for a line break" in capsys.readouterr().err


def test_several_samples_differ_and_repeat(reciter, capsys):
    options = f"--model {reciter / 'run'} --temperature 5 --sample_tokens 20"
    first, again, other = (samples(f"{options} --num_samples 3 --seed {seed}", capsys) for seed in (1, 1, 2))
    assert first == again and len({*first, *other}) == 6 and samples(f"{options} --seed 1", capsys) == first[:1]
    assert "would all be the same" in refusal(f"{options} --num_samples 2 --top_k 1", capsys)


def test_stdout_has_only_the_scores(reciter, capsys):
    (reciter / "h.jsonl").write_text(json.dumps({"ctx": "a", "endings": [*"abcd"], "label": 0}))
    data = f"--input_text {reciter / 'a.jsonl'} --hellaswag {reciter / 'h.jsonl'}"
    assert run(f"--model {reciter / 'run'} --inference_only 1 --device cpu {data}") == 0
    lines = r"val loss \d\.\d{6} at step 0\nscored 989 tokens.*\nHellaSwag accuracy \d\.\d{4} at step 0\n"
    assert re.fullmatch(lines, capsys.readouterr().out)


def byte_fallback():
    vocab = {f"<0x{i:02X}>": i for i in range(256)} | {"a": 256}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    return HFTokenizer("fallback", {"tokenizer.json": backend.to_str().encode()}, None)


@pytest.mark.parametrize("name", ["bytes", pytest.param("gpt2", marks=pytest.mark.hub), "fallback"])
def test_a_sample_ends_with_a_whole_character(name, monkeypatch):
    tokenizer = byte_fallback() if name == "fallback" else Tokenizer(name)
    tokens = tokenizer.encode("é 東京の駅 🙂a").tolist()
    model = SimpleNamespace(config=SimpleNamespace(V=tokenizer.size))
    monkeypatch.setattr(inference, "sample", lambda model, requests, **_: [tokens[: requests[0].count]])
    for count in range(len(tokens) + 1):
        expected = b"".join(map(tokenizer.token_bytes, tokens[:count])).decode(errors="ignore")
        assert inference.continue_texts(model, tokenizer, ["a"], count, 0, None) == ["a" + expected]
    assert expected == "é 東京の駅 🙂a"
