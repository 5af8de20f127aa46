"""nanoGPT's ckpt.pt and meta.pkl."""

import dataclasses
import pickle
import shutil

import numpy as np
import pytest
import torch

import llmpy
from dev import oracle
from tests.helpers import SMALL, refusal, run, train
from tests.published import STEP, TEXT, T, Trap, characters, loss_of


def test_character_shards_sample_their_characters(tmp_path, capsys):
    options = f"{SMALL} --n_embd 64 --sequence_length 16 --input_bin {characters(tmp_path / 'data')} --batch_size 8"
    train(f"{options} --num_iterations 150 --learning_rate 0.01", tmp_path / "run")
    shutil.rmtree(tmp_path / "data")
    model = llmpy.load(tmp_path / "run", device="cpu")
    assert llmpy.generate(model, TEXT[:7], 9, temperature=0) == TEXT[:16]
    assert len(set(TEXT)) == model.config.V and set(llmpy.generate(model, "", 99, temperature=9)) <= set(TEXT)
    assert "no end-of-text token" in refusal(f"--model {tmp_path / 'run'} --inference_only 1 --stop_at_end 1", capsys)


def test_character_shards_that_cannot_be_read_are_learnt_but_not_sampled(tmp_path, capsys):
    folder, why = characters(tmp_path / "data"), "it would run"
    assert "the shards were made with" in refusal(f"{STEP} --input_bin {folder} --tokenizer bytes", capsys)
    (folder / "meta.pkl").write_bytes(pickle.dumps({"itos": Trap(folder / "sprung")}))
    options = f"{STEP} --n_layer 1 --input_bin {folder} --num_iterations 2 --checkpoint_every 1"
    curve = train(options, tmp_path / "run")
    out, err = capsys.readouterr()
    assert why in err and "no sample will be written" in err and "--- sample" not in out
    assert (
        why in refusal(f"{options} --prompt Der --output_dir {tmp_path / 'other'}", capsys)
        and not (folder / "sprung").exists()
    )
    assert run(f"{options} --tokenizer bytes --output_dir {tmp_path / 'bytes'}") == 0
    assert "assumed to be from the tokenizer bytes" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "run/step_000002")
    assert train(f"{options} --resume 1 --prompt Der", tmp_path / "run") == curve


def gpt2_and_its_state(V, bias=True):
    torch.manual_seed(0)
    reference, state = oracle.GPT2(2, 2, 16, V, 32), {}
    modules = {"ln1": "ln_1", "qkv": "attn.c_attn", "attproj": "attn.c_proj", "ln2": "ln_2", "fc": "mlp.c_fc"}
    for (l, name), p in reference.by_llmc_name().items():
        p.data = (p.data + 0.3 * torch.randn_like(p)) * (bias or name[-1] != "b")
        module = {"wt": "wte", "wp": "wpe", "lnf": "ln_f"}.get(
            name[:-1]
        ) or f"h.{l}.{modules.get(name[:-1], 'mlp.c_proj')}"
        if bias or name[-1] != "b":
            state[f"_orig_mod.transformer.{module}.{'bias' if name[-1] == 'b' else 'weight'}"] = p.data
    state["_orig_mod.lm_head.weight"] = state["_orig_mod.transformer.wte.weight"]
    return reference, state


@pytest.mark.parametrize("bias", [True, False])
def test_nanogpts_checkpoint(bias, tmp_path, capsys):
    V, data = len(set(TEXT)), characters(tmp_path / "data/chars")
    reference, state = gpt2_and_its_state(V, bias)
    args = {"n_layer": 2, "n_head": 2, "n_embd": 16, "block_size": 32, "bias": bias, "vocab_size": V, "dropout": 0.2}
    saved = {"model": state, "optimizer": torch.optim.AdamW(reference.parameters()).state_dict(), "model_args": args}
    (tmp_path / "out").mkdir()
    torch.save(saved | {"best_val_loss": torch.tensor(1.5), "config": {"dataset": "chars"}}, tmp_path / "out/ckpt.pt")

    ids = np.fromfile(data / "val.bin", "<u2").astype(int).tolist()
    rows = torch.tensor(ids).unfold(0, T + 1, T)[:2]
    for path in tmp_path / "out", tmp_path / "out/ckpt.pt":
        model = llmpy.load(path, device="cpu")
        assert "is nanoGPT's, whose GELU is exact" in capsys.readouterr().err
        assert loss_of(model, ids) == pytest.approx(reference(rows[:, :-1], rows[:, 1:]).item(), abs=2e-5)
        assert model.tokenizer.encode(TEXT).tolist() == ids
    losses = train(f"{STEP} --model {path} --input_bin {data} --num_iterations 1 --shuffle 0", tmp_path / "run")
    assert losses == pytest.approx([loss_of(model, ids)], abs=2e-5)

    shutil.rmtree(data)
    assert "nanoGPT's meta.pkl" in refusal(f"--model {path} --inference_only 1", capsys)
    for content, message in [
        (saved | {"model_args": args | {"use_rope": True}}, "a changed nanoGPT, with the setting use_rope"),
        (saved | {"config": Trap(tmp_path / "sprung")}, "would run code"),
        (state, "cannot read that as a model"),
    ]:
        torch.save(content, path)
        assert message in refusal(f"--model {path} --inference_only 1", capsys) and not (tmp_path / "sprung").exists()


@dataclasses.dataclass
class GPTConfig:
    block_size: int = 32
    vocab_size: int = 257
    n_layer: int = 2
    n_head: int = 2
    n_embd: int = 16


def test_build_nanogpts_checkpoint(tmp_path, capsys):
    """It pickles an object of its own class, which the file names but which must never be imported."""
    reference, state = gpt2_and_its_state(257)
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 32, 32)
    for step in 5000, 19072:
        saved = {"model": state, "config": GPTConfig(), "step": step, "val_loss": 3.0}
        torch.save(saved, path := tmp_path / f"model_{step:05}.pt")
    assert "holds model_05000.pt, model_19072.pt" in refusal(f"--model {tmp_path} --inference_only 1", capsys)
    ids = list(TEXT.encode())
    rows = torch.tensor(ids).unfold(0, T + 1, T)[:2]
    expected = reference(rows[:, :-1], rows[:, 1:]).item()
    assert loss_of(llmpy.load(path, device="cpu"), ids) == pytest.approx(expected, abs=2e-5)
    assert "warning" not in capsys.readouterr().err
    assert "the shards were made with" in refusal(f"--model {path} --input_bin {characters(tmp_path / 'x')}", capsys)
    saved["config"].n_kv_head = 1
    torch.save(saved, path)
    assert "a changed nanoGPT, with the setting n_kv_head" in refusal(f"--model {path} --inference_only 1", capsys)
