"""llm.c's model, tokenizer and debug-state files."""

import hashlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from dev import oracle
from tests.helpers import metrics, patterned, refusal, run, train, write_shard
from train_gpt2 import Config


@pytest.mark.hub
@pytest.mark.slow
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
