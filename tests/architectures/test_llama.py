"""Llama, held to transformers, and with every part of the trainer."""

import json
import re
import shutil

import pytest
import torch

import dist
import llmpy
import train_gpt2
from dev import prepare_data
from llmpy import inference, machine
from llmpy.architectures import find_edits, llama
from llmpy.formats import huggingface
from llmpy.twins import fused
from tests import fake_cuda
from tests.helpers import (
    CPU,
    EIGHT_STEPS,
    assert_one_curve,
    build,
    metrics,
    predicted_and_counted,
    random_batch,
    refusal,
    run,
    slow,
    tensors,
    train,
    with_transformers,
)
from tests.llamas import BATCH, MODELS, TEXT, VARIANTS, worst_error
from train_gpt2 import Stored

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = "--architecture llama --config NKV=1,tied=0"


def answers(folder):
    return torch.load(folder / "answers.pt")


def loaded(folder, options="", dtype="float64", device=CPU):
    source = huggingface.Source(str(folder))
    return build(source.config, options, dtype, device, Stored(source.open_weights()))


def test_the_shipped_text_gets_its_twins():
    model = build(llama.Config(2, 2, 16, 100))
    assert not find_edits(model.config, model.k).parts and model.k.swiglu_backward is fused.swiglu_backward
    fast = "fused: matmul, head, classifier, norm, adamw, rmsnorm, rope, swiglu"
    assert str(model.k) == f"{fast}; plain: lookup; flash (CPU): grouped_attention"


@pytest.mark.parametrize("options", ["--kernels plain", "--loss_chunk 7", *(f"--recompute {n}" for n in (1, 2, 3))])
@pytest.mark.parametrize("name", ["tied", "untied", "ungrouped", "one_group", *VARIANTS])
def test_gradients_are_those_of_transformers_autograd(name, options, llamas):
    model, expected = loaded(llamas / name, options), answers(llamas / name)
    assert worst_error(model, expected["float64"]) < 1e-12 and worst_error(model, expected["as it is"]) < 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_the_ids_are_the_files_and_greedy_tokens_are_transformers(name, llamas, tmp_path):
    expected, model = answers(llamas / name), llmpy.load(llamas / name, device="cpu")
    for one in model, llmpy.load(llmpy.save(model, tmp_path), device="cpu", kernels="plain"):
        assert one.tokenizer.encode_prompt(TEXT) == expected["ids"]
        assert inference.next_tokens(one, BATCH[0, :5].tolist(), 30, temperature=0) == expected["greedy"]
    assert len(set(expected["greedy"])) > 3


def test_the_cache_sees_one_token_at_a_time_and_holds_only_the_shared_heads(llamas, monkeypatch):
    model, shapes = loaded(llamas / "tied"), []
    attend = torch.nn.functional.scaled_dot_product_attention

    def watched(q, k, v, **options):
        shapes.append((*q.shape[1:3], *k.shape[1:3]))
        return attend(q, k, v, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    sliding = inference.next_tokens(model, [4, 5, 6], 30, seed=1, window=8)
    assert shapes[:4] == [(6, 2, 2, 2)] * 2 + [(2, 3, 2, 3)] * 2, "one token's 6 heads go as 2 groups of 3"
    assert sliding == inference.next_tokens(loaded(llamas / "tied", "--kernels plain"), [4, 5, 6], 30, seed=1, window=8)


@pytest.mark.parametrize(
    "capability, dtype, attention, shared", [((8, 0), "bfloat16", "flash", 2), ((7, 5), "float32", "efficient", 6)]
)
def test_on_a_stand_in_gpu(capability, dtype, attention, shared, llamas):
    with fake_cuda.gpu(capability) as gpu:
        model = loaded(llamas / "untied", dtype=None, device=gpu)
        assert model.store.dtype == getattr(torch, dtype) and model.k.chosen["lookup"] == "fused"
        gpu.cuda.calls.clear()
        gpu.cuda.heads.clear()
        assert worst_error(model, answers(llamas / "untied")["float64"]) < (0.1 if dtype == "bfloat16" else 1e-5)
        assert gpu.cuda.calls.count(attention) == 4 and gpu.cuda.heads == {(6, shared)}
        assert gpu.cuda.calls.count("addmm into fp32") == (7 * 2 + 1 if dtype == "bfloat16" else 0)


@pytest.mark.parametrize("options", ["", "--kernels plain", "--optimizer muon"])
def test_a_step_on_a_gpu_reads_nothing_back(options):
    config = llama.Config(3, 9, 576, 49152, NKV=3, tied=False)
    with fake_cuda.gpu((9, 0), "meta") as gpu:
        model = build(config, f"--sequence_length 1024 {options}", device=gpu)
        assert train_gpt2.train_step(model, [random_batch(config, 2, 1024)], 1e-4).is_meta
    assert gpu.cuda.host_waits == 0 and ("cuDNN" in str(model.k)) == ("plain" not in options)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_every_layout_gives_one_curve(optimizer, tokens, tmp_path):
    assert_one_curve(f"{tokens} {LLAMA} --optimizer {optimizer} {EIGHT_STEPS}", tmp_path)
    first, last = metrics(tmp_path / "plain", "val_loss")
    assert last < first
    assert json.loads((tmp_path / "two/step_000008/state.json").read_text())["version"] == 3


def test_bf16_follows_fp32(tokens, tmp_path):
    options = f"{tokens} {LLAMA} --num_iterations 20"
    assert train(f"{options} --dtype bfloat16", tmp_path / "a") == pytest.approx(
        train(options, tmp_path / "b"), abs=0.01
    )


def test_muon_updates_q_k_and_v_as_three_matrices(llamas):
    model = loaded(llamas / "tied", "--optimizer muon", "float32")
    before = tensors(model, "weights")
    train_gpt2.train_step(model, [random_batch(model.config, 8, 60)], 0.01, grad_clip=0)
    after, grads = tensors(model, "weights"), tensors(model, "grad")
    for key in [(1, name) for name in ("qw", "kw", "vw", "gatew", "upw")]:
        p = before[key].float().requires_grad_()
        p.grad = grads[key].float()
        torch.optim.Muon([p], lr=0.01 * model.muon_lr_factor, weight_decay=0).step()
        assert (p - after[key]).norm() < 0.06 * (p - before[key]).norm(), key  # PyTorch's iterates in bf16


@pytest.mark.parametrize(
    "options",
    [
        "",
        slow("--kernels plain"),
        "--recompute 2 --loss_chunk 64",
        "--recompute 3 --total_batch_size 2048",
        slow("--dtype bfloat16"),
        slow("--offload disk"),
        "--optimizer muon --batch_size 1 --sequence_length 16",
    ],
)
@pytest.mark.parametrize("tied, world", [(True, 1), slow(False, 2)])
def test_the_plan_is_within_five_percent(options, tied, world):
    config = llama.Config(4, 4, 128, 2000, NKV=2, tied=tied)
    options = f"--batch_size 2 --sequence_length 256 --zero_stage {world - 1} {options}"
    prediction, peaks, _ = predicted_and_counted(config, options, CPU, world)
    assert prediction.peak.total == pytest.approx(max(peaks.values()), rel=0.05)


@pytest.mark.parametrize("options", ["", "--recompute 3 --loss_chunk 512"])
def test_so_is_the_plan_for_a_gpu(options):
    config = llama.Config(4, 9, 576, 49152, NKV=3)
    with fake_cuda.gpu((9, 0), "meta") as gpu:
        options = f"--batch_size 4 --sequence_length 1024 {options}"
        prediction, peaks, _ = predicted_and_counted(config, options, gpu, 1)
    assert prediction.peak.total == pytest.approx(max(peaks.values()), rel=0.05)


def test_parameters_and_flops_count_an_untied_head_once():
    smollm2 = {"L": 30, "NH": 9, "C": 576, "V": 49152, "NKV": 3, "F": 1536}
    tied, untied = (llama.Config(**smollm2, tied=x) for x in (True, False))
    assert machine.count_parameters(tied) == 134_515_008 == machine.count_parameters(untied) - 49152 * 576
    assert machine.flops_per_token(tied, 8) == machine.flops_per_token(untied, 8)


@pytest.mark.parametrize(
    "field, value",
    [
        ("attention_bias", True),
        ("mlp_bias", True),
        ("hidden_act", "gelu"),
        ("head_dim", "16"),
        ("rope_scaling", {"type": "linear", "factor": 2}),
        ("rope_parameters", {"rope_type": "llama3", "factor": 8}),
        ("rope_scaling", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}),
        ("rope_interleaved", True),
        ("partial_rotary_factor", 0.5),
        ("sliding_window", 8),
        ("quantization_config", {"bits": 4}),
        ("rms_norm_eps", "small"),
        ("model_type", "gemma"),
    ],
)
def test_a_field_that_is_not_implemented_is_refused_by_name(field, value, llamas, tmp_path, capsys):
    config = json.loads((llamas / "tied/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {field: value}))
    assert f"has {field} = {value!r}" in refusal(f"--model {tmp_path} --inference_only 1", capsys)


@pytest.mark.parametrize("name, message", [("tied", "has no tensor lm_head"), ("untied", "which is also our head")])
def test_a_head_that_contradicts_the_config_is_refused(name, message, llamas, tmp_path, capsys):
    path = shutil.copytree(llamas / name, tmp_path / name) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": name != "tied"}))
    assert message in refusal(f"--model {path.parent} --inference_only 1", capsys)


def test_llmcs_files_are_refused(tokens, tmp_path, capsys):
    assert "is a Llama" in refusal(f"{tokens} {LLAMA} --write_tensors 1 --output_dir {tmp_path / 'run'}", capsys)


def test_shards_that_were_made_with_the_models_tokenizer_are_accepted(llamas, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(TEXT * 30, "utf-8")
    model = llamas / "tied"
    assert (
        prepare_data.main(f"{tmp_path}/a.txt --tokenizer {model} --output_dir {tmp_path}/s --val_tokens 40".split())
        == 0
    )
    options = f"--model {model} --device cpu --sequence_length 8 --num_iterations 1"
    assert run(f"{options} --input_bin {tmp_path}/s") == 0 and "warning" not in capsys.readouterr().err


def test_the_four_files_build_a_llama_from_its_config():
    with dist.join("cpu", 60) as ranks:
        model = train_gpt2.new_model(llama.Config(L=1, NH=2, C=16, V=50), ranks=ranks)
        losses = [train_gpt2.train_step(model, [random_batch(model.config, 2, 8)], 0.02)[0] for _ in range(9)]
    assert losses[-1] < 0.6 * losses[0] and "qw" in model.store.layouts[0].shapes


@pytest.mark.hub
@pytest.mark.parametrize("steps", [slow(2)])
def test_smollm2_is_fine_tuned_and_exported(steps, tmp_path, capsys):
    text = "In  1999,\n\n3 cafés sold 1,234 crêpes — 日本語 🙂\n\n\tand   weren't   sorry.  \n" * 12
    (tmp_path / "my.txt").write_text(text, encoding="utf-8")
    options = f"--model {SMOLLM2} --input_text {tmp_path / 'my.txt'} --device cpu --shuffle 0 --batch_size 1"
    train(f"{options} --num_iterations {steps} --temperature 0 --prompt In --sample_tokens 12", tmp_path / "run")
    out, err = capsys.readouterr()
    assert "warning" not in err and run(f"--model {tmp_path / 'run'} --export {tmp_path / 'out'}") == 0
    ids, loss, greedy = with_transformers(
        tmp_path,
        "from transformers import AutoModelForCausalLM as M, PreTrainedTokenizerFast as T, pipeline\n"
        f"ids = T.from_pretrained('{SMOLLM2}')(open('my.txt', encoding='utf-8').read()).input_ids\n"
        "x = torch.tensor([[2] + ids[:64]])\n"
        f"loss = M.from_pretrained('{SMOLLM2}', dtype=torch.float32)(x, labels=x).loss.item()\n"
        "result = ids, loss, pipeline('text-generation', 'out')('In', max_new_tokens=12, do_sample=False)",
    )
    assert llmpy.load(tmp_path / "out", device="cpu", inference_only=1).tokenizer.encode(text).tolist() == ids
    assert metrics(tmp_path / "run")[0] == pytest.approx(loss, abs=1e-4)
    assert re.search(r"--- sample ---\n(.*)\n-----", out, re.S)[1] == greedy[0]["generated_text"]
