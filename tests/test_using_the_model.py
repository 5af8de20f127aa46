"""Sampling, HellaSwag, and the files that other tools open."""

import hashlib
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import llmpy
from llmpy import inference
from llmpy.tokenizer import Tokenizer
from tests import oracle
from tests.helpers import CONFIG, metrics, pair, patterned, refusal, run, train, with_transformers, write_shard
from tests.test_dist import job
from train_gpt2 import Config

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


def sampled(options, capsys):
    capsys.readouterr()
    assert run(f"--inference_only 1 --device cpu {options}") == 0
    return capsys.readouterr().out.split("--- sample ---\n")[1].split("\n--------------\n")[0]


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
    shares = np.bincount([inference._pick(logits, 2.0, 3, generator) for _ in range(4000)], minlength=4) / 4000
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


@pytest.mark.hub
def test_write_tensors_gives_llmcs_files(tmp_path):
    shard = write_shard(tmp_path / "x.bin", patterned(100))
    options = f"--model gpt2 --input_bin {shard} --batch_size 1 --sequence_length 4 --sample_every 0"
    assert run(f"{options} --write_tensors 1 --num_iterations 0 --output_dir {tmp_path}") == 0
    for name, expected in {
        "gpt2_124M.bin": "3da8b207584030bcdcd207cf7a99952e3421dce92da218b351071857511bf162",
        "gpt2_124M_bf16.bin": "6661f45628102b4c6e86835d9057b5ba2c024dbf9b81445175e258b7878a1a6f",
        "gpt2_tokenizer.bin": "6f3abc21e444e4e8300e225f4e03da48ea121cf17e30f67009b8dad7a66c2f13",
    }.items():
        assert hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() == expected
    for path in tmp_path.glob("*.bin"):
        path.unlink()


def test_the_debug_state_holds_autograds_gradients(tokens, tmp_path, capsys):
    options = f"{tokens} --num_iterations 3"
    losses = train(f"{options} --write_tensors 1", tmp_path / "run")
    assert losses == train(options, tmp_path / "without")
    config, reference = Config(2, 2, 16, 257), oracle.GPT2(2, 2, 16, 257)
    named = reference.by_llmc_name()
    block = [module + end for module in ("ln1", "qkv", "attproj", "ln2", "fc", "fcproj") for end in "wb"]
    order = [(2, "wte"), (2, "wpe"), *[(l, name) for name in block for l in (0, 1)], (2, "lnfw"), (2, "lnfb")]
    sizes = [config.Vp * 16 if key[1] == "wte" else named[key].numel() for key in order]
    weights = torch.from_numpy(np.fromfile(tmp_path / "run/gpt2_tiny.bin", "<f4", offset=1024))
    for key, piece in zip(order, weights.split(sizes)):
        named[key].data = piece[: named[key].numel()].view_as(named[key])

    state = torch.from_numpy(np.fromfile(tmp_path / "run/gpt2_tiny_debug_state.bin", "<i4"))
    header, x, y, logits, loss, *grads = state.split([256, 96, 96, 96 * 257, 1, *sizes])
    assert header[:5].tolist() == [20240327, 2, 12, 8, 0]
    assert x.tolist() == patterned(97)[:-1].tolist() and y.tolist() == patterned(97)[1:].tolist()
    expected = reference.logits(x.long().view(12, 8)).flatten(0, 1)
    torch.testing.assert_close(logits.view(torch.float32), expected.flatten())
    (expected_loss := F.cross_entropy(expected, y.long())).backward()
    torch.testing.assert_close(loss.view(torch.float32)[0], expected_loss)
    for key, grad in zip(order, grads):
        torch.testing.assert_close(grad.view(torch.float32)[: named[key].numel()], named[key].grad.flatten())

    start = metrics(tmp_path / "run", "val_loss")[0]
    for name, tolerance in ("gpt2_tiny.bin", 0), ("gpt2_tiny_bf16.bin", 1e-3):
        train(f"{tokens} --model {tmp_path / 'run' / name} --inference_only 1", tmp_path / name)
        assert metrics(tmp_path / name, "val_loss") == pytest.approx([start], abs=tolerance)
    whole = (tmp_path / "run/gpt2_tiny.bin").read_bytes()
    for content, message in (whole[:-4], "truncated"), (whole[:16] + b"\xff\xff\xff\x7f" + whole[20:], "outside 1 to"):
        (tmp_path / "bad.bin").write_bytes(content)
        assert message in refusal(f"{tokens} --model {tmp_path / 'bad.bin'}", capsys)
