"""Each of dev/patches, from edit to sample, beside a forward pass that shares no code with it."""

import json
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.editing import checkout, edit_file, patched
from tests.helpers import metrics, on_ranks, patterned, python, refusal

PATCHES = {
    "rmsnorm": "weight ln1b is absent there",
    "rope": "weight wpe is absent there",
    "swiglu": "weight gatew is (",
}

TWO_RANKS = "-m torch.distributed.run --standalone --nproc-per-node 2"

SCRIPT = """
import json, shutil, sys, train_gpt2, llmpy
from llmpy import inference

def run(options):
    train_gpt2.main([*sys.argv[1:], *options.split()])

run("--output_dir whole --checkpoint_every 30 --keep_checkpoints 9")
shutil.copytree("whole", "cut", ignore=shutil.ignore_patterns("step_000060"))
run("--output_dir cut --resume 1 --recompute 2 --offload disk")
model = llmpy.load("cut", device="cpu")
json.dump(inference.next_tokens(model, [5, 6, 8], 24, seed=1, window=model.window), open("sample.json", "w"))
"""


def logits(name, w, tokens, L=2, NH=2):
    """tokens: (B, T). `w` is a checkpoint, whose matrices are (in, out)."""

    def norm(x, at):
        if name == "rmsnorm":
            return F.rms_norm(x, x.shape[-1:], w[f"{at}.weight"], 1e-5)
        return F.layer_norm(x, x.shape[-1:], w[f"{at}.weight"], w[f"{at}.bias"])

    def linear(x, at):
        return x @ w[f"{at}.weight"] + w[f"{at}.bias"]

    def rotated(x):
        angle = torch.outer(torch.arange(T), 10000 ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1]))
        z = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angle)
        return torch.cat([z.real, z.imag], -1)

    T = tokens.shape[1]
    x = w["wte.weight"][tokens] + (0 if name == "rope" else w["wpe.weight"][:T])
    for h in (f"h.{l}" for l in range(L)):
        q, k, v = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn").unflatten(2, (3, NH, -1)).permute(2, 0, 3, 1, 4)
        q, k = (rotated(q), rotated(k)) if name == "rope" else (q, k)
        att = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(att.transpose(1, 2).flatten(2), f"{h}.attn.c_proj")
        up = linear(ln := norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        hidden = (
            F.silu(ln @ w[f"{h}.gatew"] + w[f"{h}.gateb"]) * up if name == "swiglu" else F.gelu(up, approximate="tanh")
        )
        x = x + linear(hidden, f"{h}.mlp.c_proj")
    return norm(x, "ln_f") @ w["wte.weight"].T


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_applies_and_trains(name, tokens, tmp_path):
    options = f"{tokens} --num_iterations 60 --learning_rate 0.02 --val_loss_every 250 --output_dir run"
    assert "warning" not in python(f"train_gpt2.py {options}", patched(tmp_path, name))
    first, last = metrics(tmp_path / "run", "val_loss")
    assert last < 0.6 * first
    assert {path.name for path in tmp_path.glob("run/step_000060/source/*")} == {"kernels.py", "train_gpt2.py"}


@pytest.mark.slow
@pytest.mark.parametrize("name", PATCHES)
def test_from_edit_to_sample(name, tokens, tmp_path, capsys):
    (patched(tmp_path, name) / "script.py").write_text(SCRIPT)
    checked = python("-m dev.gradcheck", tmp_path)
    assert checked.count(f"{name}_backward") > 4 and "warning" not in checked and "passed over" not in checked

    output = python(f"script.py {tokens} --num_iterations 60 --learning_rate 0.02", tmp_path)
    assert "warning" not in output and "python -m dev.gradcheck" in output
    banner = " ".join(re.search(r"^kernels(.*?)^edited", output, re.M | re.S)[1].split())
    assert re.search(rf"as edited: [\w, ]*{name}", banner)
    assert ("layernorm" in banner, "gelu" in banner) == (name != "rmsnorm", name != "swiglu")
    losses = metrics(tmp_path / "whole")
    assert losses[-1] < 0.6 * losses[0] and metrics(tmp_path / "cut") == losses

    last = tmp_path / "cut/step_000060"
    w = {key.removeprefix("transformer."): x for key, x in load_file(last / "model.safetensors").items()}
    rows = torch.tensor(patterned(500)).unfold(0, 9, 8)
    loss = F.cross_entropy(logits(name, w, rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
    assert metrics(tmp_path / "cut", "val_loss")[-1] == pytest.approx(loss.item(), abs=1e-5)
    written, dice = [5, 6, 8], torch.Generator().manual_seed(1)
    for _ in range(24):
        chances = logits(name, w, torch.tensor([written[-8:]]))[0, -1].double().softmax(0)
        written.append(int(torch.multinomial(chances, 1, generator=dice)))
    assert json.loads((tmp_path / "sample.json").read_text()) == written[3:] and len(set(written)) > 8

    assert json.loads((last / "config.json").read_text())["model_type"] == "llmpy-edited"
    assert PATCHES[name] in refusal(f"--model {last} --inference_only 1", capsys)


@pytest.mark.slow
def test_a_wrong_sign_in_ropes_backward(tmp_path):
    edit_file(patched(tmp_path, "rope") / "kernels.py", "_turn(dout, B, NH, -1)", "_turn(dout, B, NH, 1)")
    assert python("-m dev.gradcheck", tmp_path, status=1).splitlines()[-1].startswith("WRONG: rope_backward ")


@pytest.mark.slow
@pytest.mark.parametrize("name", PATCHES)
def test_the_plan_follows(name, tmp_path):
    plan = "--device cpu --n_embd 128 --batch_size 4 --sequence_length 256 --plan 1 --plan_measure 1 --output_dir ."
    python(f"train_gpt2.py {plan}", patched(tmp_path, name))
    found = json.loads((tmp_path / "plan.json").read_text())
    assert found["peak_bytes"] == pytest.approx(found["measured_peak_bytes"], rel=0.02)


@pytest.mark.slow
def test_ranks_with_different_files_are_refused(tokens, tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    checkout(tmp_path / "0"), patched(tmp_path / "1", "rope")
    node = f"sh -c 'cd $RANK && {sys.executable} train_gpt2.py {tokens}'"
    output = python(f"{TWO_RANKS} --no-python {node}", tmp_path, status=1)
    assert "ranks 0 and 1 differ in code" in output


@pytest.mark.slow
def test_a_gradient_that_is_added_to_late_reaches_every_rank(tokens, tmp_path):
    """A bias on the embeddings. Its gradient is the last to be made, whichever table it is in."""
    trainer = checkout(tmp_path) / "train_gpt2.py"
    edit_file(trainer, "    branch = None", "    x, branch = x + outer.w.lnfb, None")
    edit_file(trainer, "    if reduce:\n", "    outer.dw.lnfb += dx.sum(0)\n    if reduce:\n")
    options = f"train_gpt2.py {tokens} --num_iterations 8 --batch_size 2 --total_batch_size 32 --learning_rate 0.03"
    python(f"{options} --output_dir one", tmp_path)
    on_ranks(2, f"{options} --output_dir two", tmp_path)
    assert metrics(tmp_path / "two") == pytest.approx(metrics(tmp_path / "one"), abs=1e-5)
    edit_file(trainer, "outer.w.lnfb, None", 'store.fetch(0, "forward").w.ln1b, None')
    edit_file(trainer, "outer.dw.lnfb += ", 'model.store.fetch(0, "backward").dw.ln1b += ')
    python(f"{options} --output_dir block_one", tmp_path)
    on_ranks(2, f"{options} --output_dir block_two", tmp_path)
    assert metrics(tmp_path / "block_two") == pytest.approx(metrics(tmp_path / "block_one"), abs=1e-5)


@pytest.mark.slow
def test_two_ranks_with_zero_give_one_ranks_losses(tokens, tmp_path):
    options = f"train_gpt2.py {tokens} --num_iterations 8 --total_batch_size 192 --weight_decay 5"
    python(f"{options} --output_dir one", patched(tmp_path, "swiglu"))
    on_ranks(2, f"{options} --zero_stage 1 --output_dir two", tmp_path)
    assert metrics(tmp_path / "two") == pytest.approx(metrics(tmp_path / "one"), abs=1e-5)
