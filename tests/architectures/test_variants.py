"""Llama 3, Mistral, Qwen2 and Qwen3. test_llama.py holds their gradients and greedy tokens to transformers'."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import llmpy
import train_gpt2
from dev import gradcheck
from llmpy import inference, machine
from llmpy.architectures import find_edits, llama, llama_variants
from llmpy.formats import huggingface
from tests import fake_cuda
from tests.editing import LLAMA, checkout, edit_file, replaced, written
from tests.helpers import (
    CPU,
    EIGHT_STEPS,
    ROOT,
    assert_one_curve,
    build,
    predicted_and_counted,
    python,
    random_batch,
    refusal,
    run,
    slow,
    train,
    with_transformers,
)
from tests.llamas import BATCH, VARIANTS, worst_error
from train_gpt2 import Stored

SOURCE = (ROOT / "llmpy/architectures/llama_variants.py").read_text(encoding="utf-8")
FROM_SCRATCH = {
    "llama3": "--architecture llama --config NKV=1,rope_scaling=(8,1,4,16)",
    "mistral": "--architecture mistral --config hs=4",
    "qwen2": "--architecture qwen2 --config NKV=1,tied=0",
    "qwen3": "--architecture qwen3 --config NKV=1,hs=12",
}


def loss_of(folder, **flags):
    return train_gpt2.token_losses(llmpy.load(folder, device="cpu", **flags), BATCH).mean().item()


def expected_loss(folder):
    return pytest.approx(torch.load(folder / "answers.pt")["float64"]["loss"].item() / BATCH[:, 1:].numel(), abs=1e-5)


def changed(folder, to, without=(), **fields):
    path = shutil.copytree(folder, to) / "config.json"
    path.write_text(json.dumps({k: x for k, x in (json.loads(path.read_text()) | fields).items() if k not in without}))
    return to


@pytest.mark.parametrize("name", VARIANTS)
def test_each_gets_its_twins_and_the_kv_cache(name, llamas, monkeypatch):
    model, lengths = llmpy.load(llamas / name, device="cpu"), []
    assert not find_edits(model.config, model.k).parts
    assert [op for op, version in model.k.chosen.items() if version == "plain"] == ["lookup"]
    real = inference._last_logits
    monkeypatch.setattr(inference, "_last_logits", lambda m, x, start: lengths.append(len(*x)) or real(m, x, start))
    inference.next_tokens(model, [4, 5, 6], 3)
    assert lengths == [1, 1, 1], "the earlier tokens come from the cache"


def test_a_tuned_export_has_the_same_type_and_loss_in_transformers(llamas, tokens, tmp_path):
    data = tokens[tokens.index("--input_bin") :]
    for name, options in FROM_SCRATCH.items():
        train(f"--model {llamas / name} {data} --device cpu --num_iterations 2 --sample_every 0", tmp_path / name)
        train(f"{tokens} {options} --num_iterations 9 --learning_rate 0.05", tmp_path / f"new_{name}")
    names = [prefix + name for name in VARIANTS for prefix in ("", "new_")]
    for name in names:
        assert run(f"--model {tmp_path / name} --export {tmp_path / 'out' / name}") == 0
    theirs = with_transformers(
        tmp_path,
        f"x, load = torch.tensor({BATCH.tolist()}), transformers.AutoModelForCausalLM.from_pretrained\n"
        f"models = [load('out/' + name, output_loading_info=True) for name in {names}]\n"
        "assert not any(any(info.values()) for _, info in models)\n"
        "result = [(type(m).__name__, m(x, labels=x).loss.item()) for m, _ in models]",
    )
    for name, (their_class, loss) in zip(names, theirs):
        assert their_class.lower() == name.removeprefix("new_").replace("llama3", "llama") + "forcausallm"
        assert loss_of(tmp_path / name) == pytest.approx(loss, abs=1e-5)


def test_the_files_of_transformers_4_give_the_same_model(llamas, tmp_path):
    rope = json.loads((llamas / "llama3/config.json").read_text())["rope_parameters"]
    old = changed(
        llamas / "llama3", tmp_path / "a", ["rope_parameters"], rope_theta=rope.pop("rope_theta"), rope_scaling=rope
    )
    assert loss_of(old) == expected_loss(llamas / "llama3")
    unused_window = changed(llamas / "qwen2", tmp_path / "b", ["layer_types"], sliding_window=4, rope_scaling=None)
    assert loss_of(unused_window) == expected_loss(llamas / "qwen2")


@pytest.mark.parametrize(
    "name, fields, without, message",
    [
        ("mistral", {"sliding_window": 16}, [], "sliding_window = 16"),
        ("mistral", {"max_position_embeddings": 8192}, ["sliding_window"], "sliding_window = 4096"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 16}, [], "sliding_window = 16"),
        ("qwen3", {"attention_bias": True}, [], "attention_bias = True"),
        ("qwen3", {}, ["head_dim"], "config.json implies (768, 48)"),
        ("qwen3", {"head_dim": 10**9}, [], "hs = 1000000000, outside"),
        ("qwen3", {"model_type": "qwen2"}, [], "has no tensor model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, fields, without, message, llamas, tmp_path, capsys):
    folder = changed(llamas / name, tmp_path / "a", without, **fields)
    assert message in refusal(f"--model {folder} --inference_only 1", capsys)


def test_a_model_with_a_sliding_window_runs_inside_that_window(llamas, tmp_path):
    folder = changed(llamas / "mistral", tmp_path / "a", sliding_window=11)
    assert loss_of(folder, config="maxT=11") == expected_loss(llamas / "mistral")
    llmpy.export(folder, tmp_path / "out", config="maxT=11")
    assert llmpy.load(tmp_path / "out", device="cpu").config.maxT == 11


@pytest.mark.parametrize(
    "options, message",
    [
        ("--model {}/qwen2 --architecture llama", "the weights of a qwen2, and llama is not one"),
        ("--model {}/tied --architecture qwen3", "the weights of a llama, and qwen3 is not one"),
        ("--model {}/llama3 --architecture COPY", "needs llama_variants.py"),
        ("--model {}/tied --config model_type=qwen2", "the model has 'llama'"),
        ("--model {}/tied --config hs=4", "the model has 8"),
        ("--architecture qwen3 --config hs=7", "hs is 7"),
        ("--architecture llama --config rope_scaling=8", "such as (8, 1, 4, 8192)"),
        ("--architecture llama --config rope_scaling=(8,4,4,16)", "low below high"),
        ("--architecture llama --config model_type=gemma", "no model_type 'gemma'"),
    ],
)
def test_flags_that_do_not_fit_are_refused(options, message, llamas, tmp_path, capsys):
    options = options.format(llamas).replace("COPY", str(written(tmp_path, LLAMA)))
    assert message in refusal(f"{options} --inference_only 1", capsys)


def test_a_plain_llama_can_get_scaled_rope(llamas, tmp_path):
    plain = changed(llamas / "llama3", tmp_path / "a", rope_parameters={"rope_theta": 50.0})
    assert loss_of(plain) != expected_loss(llamas / "llama3")
    assert loss_of(plain, config="rope_scaling=(8,1,4,32)") == expected_loss(llamas / "llama3")
    assert type(llmpy.load(llamas / "tied", device="cpu").config) is llama.Config
    assert loss_of(llamas / "tied", config="rope_scaling=(1,1,4,32)") == expected_loss(llamas / "tied")


def test_weights_are_found_as_transformers_finds_them(llamas, tmp_path):
    folder = changed(llamas / "qwen2", tmp_path / "a", transformers_weights="best.safetensors")
    weights = load_file(folder / "model.safetensors")
    save_file({name.removeprefix("model."): x for name, x in weights.items()}, folder / "best.safetensors")
    save_file({name: x * 0 for name, x in weights.items()}, folder / "model.safetensors")
    assert loss_of(folder) == expected_loss(llamas / "qwen2")


def test_a_copy_of_the_file_is_the_same_architecture_until_it_is_edited(llamas, tmp_path, capsys):
    model = llmpy.load(llamas / "qwen3", device="cpu", architecture=written(tmp_path, SOURCE))
    assert not find_edits(model.config, model.k).parts and "warning" not in capsys.readouterr().err
    edited = written(tmp_path, replaced(SOURCE, "(2 * math.pi)", "math.pi"))
    model = llmpy.load(llamas / "llama3", device="cpu", architecture=edited)
    assert model.k.chosen["scaled_rope"] == "as edited"
    assert loss_of(llamas / "llama3", architecture=edited) != expected_loss(llamas / "llama3")


def test_llamas_own_block_is_an_edit_to_a_variant(tmp_path):
    block = LLAMA[LLAMA.index("def block_forward") : LLAMA.index("def block_backward")]
    start, end = SOURCE.index("def block_forward"), SOURCE.index("def block_backward")
    path = written(tmp_path, SOURCE[:start] + block + SOURCE[end:])
    model = llmpy.load("tiny", device="cpu", architecture=path, config="model_type=qwen2")
    assert "block_forward" in find_edits(model.config).to_forward_pass


def test_an_edit_that_a_variant_does_not_run_is_named(tokens, tmp_path):
    edit_file(checkout(tmp_path) / "llmpy/architectures/llama.py", "(2 * i / hs)", "(i / hs)")
    output = python(f"train_gpt2.py {tokens} --architecture qwen3 --num_iterations 1", tmp_path)
    assert "your edit to _rotate in llama.py does not run" in output


def test_the_banners_check_of_an_edited_llama_3_reaches_the_edit(llamas, tmp_path):
    edit_file(checkout(tmp_path) / "llmpy/architectures/llama_variants.py", "scaling, 0, -1)", "(), 0, -1)")
    output = python(f"train_gpt2.py --model {llamas / 'llama3'} --config maxT=32 --inference_only 1", tmp_path)
    command = output.split("To check the gradients: python ")[1].splitlines()[0]
    assert "WRONG: scaled_rope_backward" in python(command, tmp_path, status=1)


@pytest.mark.parametrize("name", ["qwen3", slow("qwen2"), slow("llama --config hs=6")])
def test_gradcheck_takes_them(name, capsys):
    assert gradcheck.main(f"--architecture {name} --shape 2 2 16 9".split()) == 0
    assert "scaled_rope_backward" in capsys.readouterr().out


@pytest.mark.parametrize(
    "old, new", [("(dkey.view(-1, hs)", "(2 * dkey.view(-1, hs)"), slow("dw.vw, dvb", "dw.vw, None")]
)
def test_gradcheck_of_a_copy_reaches_the_lines_of_each_variant(old, new, tmp_path, capsys):
    assert (
        gradcheck.main(f"--architecture {written(tmp_path, replaced(SOURCE, old, new))} --shape 2 2 16 9".split()) == 1
    )
    assert "WRONG: block_backward" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3"])
def test_on_a_stand_in_gpu(name, llamas):
    source = huggingface.Source(str(llamas / name))
    with fake_cuda.gpu((8, 0)) as gpu:
        model = build(source.config, "", None, gpu, Stored(source.open_weights()))
        assert model.store.dtype == torch.bfloat16 and model.k.chosen["grouped_attention"] == "flash"
        assert worst_error(model, torch.load(llamas / name / "answers.pt")["float64"]) < 0.1


@pytest.mark.parametrize("kind, options", [("qwen2", ""), ("qwen3", "--optimizer muon"), ("llama", "--kernels plain")])
def test_a_step_on_a_gpu_reads_nothing_back(kind, options):
    config = llama_variants.Config(2, 16, 1024, 151936, NKV=8, model_type=kind, hs=128, rope_scaling=(8, 1, 4, 512))
    with fake_cuda.gpu((9, 0), "meta") as gpu:
        model = build(config, f"--sequence_length 1024 {options}", device=gpu)
        assert train_gpt2.train_step(model, [random_batch(config, 4, 1024)], 1e-4).is_meta
    assert gpu.cuda.host_waits == 0


@pytest.mark.slow
@pytest.mark.parametrize("name, optimizer", [*zip(FROM_SCRATCH, ["adamw", "muon", "muon", "adamw"]), ("qwen3", "muon")])
def test_every_layout_gives_one_curve(name, optimizer, tokens, tmp_path):
    options = f"{tokens} {FROM_SCRATCH[name]} --optimizer {optimizer} {EIGHT_STEPS}"
    plain = assert_one_curve(options, tmp_path)
    assert train(f"{options} --dtype bfloat16", tmp_path / "bf16") == pytest.approx(plain, abs=0.02)


@pytest.mark.parametrize("kind, V", [("qwen3", 2000), slow("qwen2", 262144)])
def test_the_plan_is_within_five_percent(kind, V):
    config = llama_variants.Config(4, 4, 64, V, NKV=2, model_type=kind, hs=48)
    prediction, peaks, _ = predicted_and_counted(config, "--batch_size 2 --sequence_length 256", CPU, 1)
    assert prediction.peak.total == pytest.approx(max(peaks.values()), rel=0.05)


def test_the_published_shapes_have_the_published_sizes():
    qwen2 = llama_variants.Config(24, 14, 896, 151936, NKV=2, F=4864, model_type="qwen2")
    qwen3 = llama_variants.Config(28, 16, 1024, 151936, NKV=8, F=3072, model_type="qwen3", hs=128)
    llama3 = llama_variants.Config(16, 32, 2048, 128256, NKV=8, F=8192, rope_scaling=(32, 1, 4, 8192))
    assert [*map(machine.count_parameters, (qwen2, qwen3, llama3))] == [494_032_768, 596_049_920, 1_235_814_400]
    assert machine.flops_per_token(qwen3, 10) == 6 * 596_049_920 + 6 * 28 * 2048 * 10
