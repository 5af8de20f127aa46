"""Models and tokenizers as people publish them: transformers' ids and loss, or a refusal that names the part."""

import functools
import json
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import llmpy
from dev import prepare_data
from llmpy import hub
from llmpy.data import documents
from llmpy.data import tokens as tokenizing
from llmpy.tokenizer.loading import load_tokenizer
from tests import published
from tests.fake_hub import fake_hub
from tests.helpers import ROOT, SMALL, job, metrics, python, reading, refusal, run, slow, tokens_of, train
from tests.published import STEP, TEXT, Trap, characters, loss_of

# Each with its end-of-text token
TOKENIZERS = {"only_tokenizer_json": 0, "vocab_and_merges": 0, "prefix_space": 0, "bos": 0}
TOKENIZERS |= {"older_added_tokens": 311, "saved_by_transformers": 0, "marker_without_a_row": 1}
TOKENIZERS |= {"marker_in_the_padding": 1, "bert": 3, "bert_saved": 3, "unigram": 2, "llama_like": 1, "words": 1}
WEIGHTS = dict.fromkeys(["pickle", "pickle_before_1_6", "pickles", "only_the_head", "other_name_for_heads"], 0)
# These have no tokenizer.json, and transformers takes seconds to make each one
CONVERTED = ["prefix_space", "bos", "older_added_tokens", "marker_in_the_padding", "bert"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    python(f"-m tests.published {folder}")
    (folder / "text.txt").write_text(TEXT, "utf-8")
    return folder


def answers(folder):
    return json.loads((folder / "answers.json").read_text())


@pytest.mark.parametrize("name", [slow(x) if x in CONVERTED else x for x in TOKENIZERS | WEIGHTS])
def test_ids_loss_and_greedy_text_are_transformers(name, models, tmp_path):
    theirs, eot = answers(models)[name], (TOKENIZERS | WEIGHTS)[name]
    model = llmpy.load(models / name, device="cpu")
    assert model.tokenizer.encode(TEXT).tolist() == theirs["bare"] and model.tokenizer.eot == eot
    assert loss_of(model, theirs["bare"]) == pytest.approx(theirs["loss"], abs=2e-5)
    sample = llmpy.generate(model, "Der Bär", 6, temperature=0)
    endings = "r" + sample[7:], "r" + sample[7:] + "\ufffd"  # transformers also shows half a character at the end
    assert sample.startswith("Der Bär") and theirs["greedy"].endswith(endings) and sample[7:]

    document = theirs["whole"] if theirs["whole"] != theirs["bare"] else [eot, *theirs["bare"]]
    document = document + [eot] if eot not in document else document
    assert (
        np.concatenate([*tokenizing.tokenize([(True, TEXT)] * 2, model.tokenizer, reading())]).tolist() == document * 2
    )
    options = f"{STEP} --model {models / name} --input_text {models / 'text.txt'} --num_iterations 1 --shuffle 0"
    assert train(options, tmp_path) == pytest.approx([loss_of(model, document)], abs=2e-5)


@pytest.mark.parametrize("names", [["llama_like"], slow(TOKENIZERS)], ids=["some", "all"])
def test_a_checkpoint_carries_its_tokenizer(names, models, tmp_path, capsys):
    """It resumes and samples without the files that it came from, and transformers opens it with the same ids."""
    starts = {name: f"--model {shutil.copytree(models / name, tmp_path / 'gone' / name)}" for name in names}
    given = {"file": shutil.copy(models / "unigram/tokenizer.json", tmp_path / "gone"), "bytes": "bytes"}
    given["folder"] = shutil.copytree(models / "bert_saved", tmp_path / "gone/folder")
    given["characters"] = characters(tmp_path / "gone/data") / "meta.pkl"
    starts |= {name: f"{SMALL} --tokenizer {tokenizer}" for name, tokenizer in given.items()}
    common = f"{STEP} --input_text {models / 'text.txt'} --num_iterations 4 --checkpoint_every 2"
    curves = {name: train(f"{start} {common}", tmp_path / name) for name, start in starts.items()}
    shutil.rmtree(tmp_path / "gone")
    for name in starts:
        (tmp_path / name / "step_000004").rename(tmp_path / f"{name}.last")
        capsys.readouterr()
        assert train("--device cpu --resume 1", tmp_path / name) == curves[name]
        assert "warning" not in capsys.readouterr().err
    python(f"-m tests.published {tmp_path} {' '.join(str(tmp_path / f'{name}.last') for name in starts)}")
    before = answers(models) | {"file": answers(models)["unigram"], "folder": answers(models)["bert_saved"]}
    before |= {"bytes": {"whole": [*TEXT.encode()]}, "characters": {"whole": [*map(sorted(set(TEXT)).index, TEXT)]}}
    for name in starts:
        theirs, model = answers(tmp_path)[f"{name}.last"], llmpy.load(tmp_path / name, device="cpu")
        assert theirs["whole"] == before[name]["whole"] and model.tokenizer.encode(TEXT).tolist() == theirs["bare"]
        assert loss_of(model, theirs["bare"]) == pytest.approx(theirs["loss"], abs=2e-5)
        assert theirs["marked"] == before[name].get("marked", theirs["marked"]) or "without_a_row" in name, name
        assert theirs["eos"][1] == model.tokenizer.eot == TOKENIZERS.get(name, model.tokenizer.eot), name
        assert theirs["eos"][0] in (model.tokenizer.eot, None), name


@pytest.mark.parametrize(
    "name", [slow("prefix_space"), "saved_by_transformers", "bert_saved", "unigram", "llama_like", "words"]
)
def test_cutting_a_long_document_changes_no_token(name, models, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "_PART", 150)
    monkeypatch.setattr(tokenizing, "_CONTEXT", 60)
    monkeypatch.setattr(documents, "BLOCK", 97)
    tokenizer = load_tokenizer(str(models / name))
    bits = [*published.CORPUS.split(" ")[:20], " ", "  ", "\n", " <sep> ", "东京" * 20, "n" * 13]
    for seed in range(5):
        words = "".join(random.Random(seed).choices(bits, k=900))
        (tmp_path / "a.txt").write_text(words, "utf-8")
        whole, (before, after) = (
            tokenizer.backend.encode(words, add_special_tokens=False),
            tokenizer.around_a_document(),
        )
        assert len(list(tokenizing._parts([(True, words)], tokenizer))) > 20
        assert tokens_of(tmp_path / "a.txt", tokenizer=tokenizer) == before + whole.ids + after


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def with_tensors(folder, **tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")


def only(folder, *files):
    for path in folder.glob("[vm][oe]*"):  # vocab.json and merges.txt
        path.unlink()
    for file in files:
        (folder / file).write_text("?")


def with_a_pickle(folder, content):
    (folder / "model.safetensors").unlink()
    torch.save(content, folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    "change, message",
    [
        slow(lambda f: only(f, "spiece.model"), "transformers could not make one"),
        (lambda f: only(f), "no tokenizer files"),
        slow(lambda f: (f / "merges.txt").unlink(), "`merges`"),
        (lambda f: (f / "tokenizer.json").write_text("{"), "cannot read the tokenizer"),
        slow(lambda f: edit(f / "tokenizer_config.json", tokenizer_class="T5Tokenizer"), "spiece.model"),
        (lambda f: edit(f / "tokenizer_config.json", auto_map={}), "code of its own"),
        slow(lambda f: edit(f / "added_tokens.json", **{"<sep>": 310}), "gives <sep> the id 310, and the model has"),
        (lambda f: edit(f / "config.json", vocab_size=300), "has 310 tokens, and the model has 300"),
        (lambda f: edit(f / "config.json", auto_map={"AutoModel": "x.X"}), "auto_map"),
        (lambda f: edit(f / "config.json", quantization_config={"bits": 4}), "quantization_config"),
        (lambda f: (f / "config.json").write_text("[]"), "as a JSON object"),
        (lambda f: (f / "adapter_model.safetensors").touch(), "holds an adapter"),
        (lambda f: edit(f / "config.json", transformers_weights="b.safetensors"), "transformers_weights = 'b."),
        (lambda f: edit(f / "config.json", transformers_weights="../model/model.safetensors"), "transformers_weights"),
        (lambda f: with_tensors(f, **{"lm_head.weight": torch.ones(310, 16)}), "lm_head.weight"),
        (lambda f: with_tensors(f, **{"transformer.ln_f.bias": torch.ones(16, dtype=torch.int8)}), "torch.int8"),
        (lambda f: with_a_pickle(f, {"x": Trap(f / "sprung")}), "would run code"),
        (lambda f: with_a_pickle(f, [1]), "holds a list"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin").write_text("PK"), "not a valid PyTorch"),
        (lambda f: (f / "model.safetensors").rename(f / "tf_model.h5"), "merges.txt, tf_model.h5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_reproduced_is_refused_by_name(change, message, models, tmp_path, capsys):
    change(folder := shutil.copytree(models / "vocab_and_merges", tmp_path / "model"))
    assert message in refusal(f"{STEP} --model {folder} --input_text {models / 'text.txt'}", capsys)
    assert not (folder / "sprung").exists()


@pytest.mark.parametrize(
    "name, change, options, warning",
    [
        ("vocab_and_merges", lambda f: with_tensors(f, **{"score.weight": torch.ones(2)}), "", "does not use: score."),
        ("vocab_and_merges", lambda f: edit(f / "config.json", n_layer=1), "", "does not use: h.1."),
        ("vocab_and_merges", lambda f: edit(f / "adapter_config.json"), "", "taken to be the merged ones"),
        ("vocab_and_merges", None, "--tokenizer bytes", "has a tokenizer of its own"),
        slow("bos", lambda f: edit(f / "tokenizer_config.json", tokenizer_class="X"), "--tokenizer bytes", "its place"),
        ("words", None, "--prompt 'Der Wolf'", "does not know, which become [UNK]"),
        ("llama_like", None, "--prompt 'Der Wölf'", "no token for them: 'W'"),
    ],
)
def test_nothing_is_dropped_in_silence(name, change, options, warning, models, tmp_path, capsys):
    folder = shutil.copytree(models / name, tmp_path / "model")
    if change:
        change(folder)
    assert run(f"{STEP} --model {folder} --input_text {models / 'text.txt'} --num_iterations 1 {options}") == 0
    out, err = capsys.readouterr()
    assert warning in err and "dropout  none, where the model's files ask for 0.1" in out


@pytest.mark.parametrize("name, warning", [("words", "which become [UNK]"), ("llama_like", "no token for them: 'W'")])
def test_scoring_counts_the_texts_bytes_and_says_what_was_lost(name, warning, models, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("Der Wolf läuft über die", "utf-8")
    for again in "ab":  # the second time, from the cache
        train(f"{STEP} --model {models / name} --inference_only 1 --input_text {tmp_path / 'a.txt'}", tmp_path / again)
        assert warning in capsys.readouterr().err and metrics(tmp_path / again, "bytes") == [25]


@pytest.mark.hub
def test_gpt2s_own_vocabulary_stays_on_tiktoken_in_any_form(models, tmp_path, monkeypatch):
    folder = shutil.copytree(models / "only_tokenizer_json", tmp_path / "model")
    shutil.copy(hub.fetch("openai-community/gpt2", "tokenizer.json"), folder)
    monkeypatch.setattr("llmpy.tokenizer.kinds.hub", None)  # and it needs no download
    tokenizer = llmpy.load(folder, device="cpu").tokenizer
    assert tokenizer.name == "gpt2" and tokenizer.encode("Hello world<|").tolist() == [15496, 995, 27, 91]
    saved = llmpy.save(llmpy.load(folder, device="cpu"), tmp_path / "saved")
    assert llmpy.load(saved, device="cpu").tokenizer.name == "gpt2"
    splitter = json.loads((folder / "tokenizer.json").read_bytes())["pre_tokenizer"] | {"add_prefix_space": True}
    edit(folder / "tokenizer.json", pre_tokenizer=splitter)
    assert llmpy.load(folder, device="cpu").tokenizer.encode("Hello world").tolist() == [18435, 995]


@pytest.mark.slow
def test_a_checkpoint_keeps_the_settings_for_generation(models, tmp_path):
    folder = shutil.copytree(models / "older_added_tokens", tmp_path / "model")
    edit(folder / "generation_config.json", temperature=0.3, eos_token_id=[311, 310], pad_token_id=5)
    saved = llmpy.save(model := llmpy.load(folder, device="cpu"), tmp_path / "saved")
    generation, config = (json.loads((saved / f"{x}config.json").read_text()) for x in ("generation_", ""))
    assert [generation[key] for key in ("temperature", "eos_token_id")] == [0.3, [311, 310]]
    assert config["pad_token_id"] == 5 and set(model.tokenizer.end_ids) == {310, 311}


@pytest.mark.slow
def test_a_model_and_a_tokenizer_on_the_hub(models, tmp_path):
    """On a stand-in for it. When that is gone, they come from the cache."""
    script = f"""
import llmpy
model = llmpy.load("mirror/pickle", device="cpu")
scratch = llmpy.load(tokenizer="mirror/unigram", n_layer=1, device="cpu")
print([x.tokenizer.encode({TEXT!a}).tolist() for x in (model, scratch)], scratch.config.V)
"""
    (tmp_path / "script.py").write_text(script)
    go = functools.partial(python, str(tmp_path / "script.py"), PYTHONPATH=".", HF_HOME=str(tmp_path / "hf"))
    expected = f"{[answers(models)[name]['bare'] for name in ('pickle', 'unigram')]} "
    with fake_hub(models) as env:
        output = go(**env)
    assert expected in output and "warning" not in output
    output = go(HF_HUB_OFFLINE="1")
    assert expected in output and "the hub does not answer" in output


@pytest.mark.slow
def test_a_model_or_a_tokenizer_that_is_updated_on_the_hub(models, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import shutil, llmpy
for model, tokenizer in ("pickle", "unigram"), ("unigram", "pickle"):
    shutil.rmtree("hub", ignore_errors=True)
    shutil.copytree({str(models)!r} + "/" + model, "hub/model")
    shutil.copytree({str(models)!r} + "/" + tokenizer, "hub/tokenizer")
    theirs, local = (llmpy.load(name, device="cpu") for name in ("someone/model", "hub/model"))
    assert llmpy.weight(theirs, "wte").equal(llmpy.weight(local, "wte"))
    scratch = llmpy.load(tokenizer="someone/tokenizer", n_layer=1, device="cpu")
    print([x.tokenizer.encode({TEXT!a}).tolist() for x in (theirs, scratch)])
""")
    with fake_hub(tmp_path / "hub") as env:
        output = python("script.py", tmp_path, PYTHONPATH=str(ROOT), HF_HOME=str(tmp_path / "hf"), **env)
    first, second = (answers(models)[name]["bare"] for name in ("pickle", "unigram"))
    assert f"{[first, second]}\n" in output and f"{[second, first]}\n" in output


def test_a_failed_download_says_why(models, tmp_path):
    (tmp_path / "script.py").write_text("""
import errno, huggingface_hub, llmpy
def attempt(*model, **flags):
    try:
        llmpy.load(*model, device="cpu", **flags)
    except llmpy.UserError as error:
        print("refused:", error)
attempt("gated/unigram")
attempt(tokenizer="gated/unigram")
attempt("gated-weights/unigram")
attempt(tokenizer="ends-badly-")
def on_a_full_disk(repo, name, real=huggingface_hub.hf_hub_download, **how):
    if name == "model.safetensors":
        raise OSError(errno.ENOSPC, "No space left on device")
    return real(repo, name, **how)
huggingface_hub.hf_hub_download = on_a_full_disk
attempt("someone/unigram")
""")
    with fake_hub(models) as env:
        output = python(str(tmp_path / "script.py"), PYTHONPATH=".", HF_HOME=str(tmp_path / "hf"), **env)
    *gated, bad_name, full = [line for line in output.splitlines() if line.startswith("refused:")]
    assert len(gated) == 3 and all("it answers 401" in line and "hf auth login" in line for line in gated)
    assert "ends-badly-" in bad_name
    assert "cannot download model.safetensors" in full and "No space left" in full and "HF_HOME" in full


def test_shards_are_held_to_the_tokenizer_that_made_them(models, tmp_path, capsys):
    making = (
        f"{models / 'text.txt'} --tokenizer {models / 'unigram'} --output_dir {tmp_path / 'shards'} --val_tokens 20"
    )
    assert prepare_data.main(making.split()) == 0
    printed = capsys.readouterr().out.splitlines()[-1]
    shards = np.concatenate([np.fromfile(next(tmp_path.glob(f"shards/*{x}*")), "<u2")[512:] for x in ("val", "train")])
    assert shards.tolist() == [2, *answers(models)["unigram"]["bare"]]
    options = f"{STEP} --num_iterations 1 --input_bin {tmp_path / 'shards'}"
    for more in "", printed, f"--model {models / 'unigram'}":
        assert run(f"{options} {more}") == 0
        out, err = capsys.readouterr()
        assert "--- sample" in out and "vocabulary 257" not in out and "made with" not in err
    assert "the shards were made with" in refusal(f"{options} --model {models / 'bert_saved'}", capsys)
    assert "make them all with one" in refusal(f"{options} --input_val_bin {characters(tmp_path / 'other')}", capsys)
    shutil.rmtree(tmp_path / "shards/tokenizer")
    assert (
        run(f"{options} --model {models / 'bert_saved'}") == 0 and "do not say whose tokens" in capsys.readouterr().err
    )


@pytest.mark.slow
def test_two_ranks_and_the_plan(models, tmp_path, capsys):
    options = f"{SMALL} --tokenizer {models / 'words'} --input_text {models / 'text.txt'} --batch_size 2"
    options += " --total_batch_size 32 --num_iterations 3 --sample_every 3 --stop_at_end 1 --num_samples 2"
    job(2, "runs", f"{options} --output_dir {tmp_path / 'two'}")
    assert metrics(tmp_path / "two") == pytest.approx(train(options, tmp_path / "one"), abs=1e-5)
    capsys.readouterr()
    assert run(f"{options} --plan 1") == 0
    assert f"vocabulary {published.words().get_vocab_size()}," in capsys.readouterr().out


@pytest.mark.parametrize("name", ["no/such/file", "gone.json", "{empty}"])
def test_a_tokenizer_that_is_not_there(name, tokens, tmp_path, capsys):
    assert "give gpt2, bytes, a tokenizer.json" in refusal(
        f"{tokens} --tokenizer {name.format(empty=tmp_path)}", capsys
    )
