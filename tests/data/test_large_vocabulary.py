"""Ids beyond 65,535: in text, the cache, shards and chats."""

import json

import numpy as np
import pytest
import tokenizers
import torch

import llmpy
import train_gpt2
from dev import prepare_data
from llmpy import data, flags
from llmpy.run import complete, open_data
from llmpy.run.model import Origin
from llmpy.tokenizer import load_tokenizer
from tests import fake_cuda
from tests.chat_models import assistant, user
from tests.helpers import SMALL, json_lines, patterned, refusal, run, settings_for, slow, tokens_of, train, write_shard
from train_gpt2 import Config

V = 262144
IDS = [V - 2, 65536, 7, 131072, 65535, 196615, *range(70000, 70200)]
TEXT, END = " ".join(f"w{i}" for i in IDS), V - 1


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """A tokenizer whose token i is the word wi."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(V - 1)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str((folder := tmp_path_factory.mktemp("words")) / "tokenizer.json"))
    return load_tokenizer(str(folder))


def llama_3_shard(path, ids):
    header = np.zeros(256, "<i4")
    header[:3] = 20240801, 7, len(ids)
    path.write_bytes(header.tobytes() + np.asarray(ids, "<u4").tobytes())
    return path


def opened(words, options):
    return open_data(complete(flags.parse(options.split())), Origin(Config(1, 1, 8, V), words))[1]


def test_text_keeps_its_ids_in_training_and_validation(words, tmp_path):
    (path := tmp_path / "a.txt").write_text(TEXT)
    assert tokens_of(path, tokenizer=words) == [END, *IDS] == [END, *words.encode(TEXT).tolist()]
    inputs = opened(words, f"--input_text {path} --sequence_length 8 --shuffle 0")
    assert inputs.train.batch([0]).tolist() == [[END, *IDS[:8]]] and inputs.val.batch([0]).tolist() == [IDS[-20:-11]]


def test_chats_keep_their_ids_and_masks(words, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(
        json_lines([[user("w65536 w131079"), assistant("w7 w196615 w65543")]] * 2)
    )
    ids, mask = opened(words, f"--input_text {path} --inference_only 1").val.batch([0])
    assert ids.tolist() == [[0, 65536, 131079, END, 0, 7, 196615, 65543, END]]
    assert mask.tolist() == [[False] * 4 + [True] * 4]


def test_prepared_shards_are_llmcs_for_llama_3(words, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    assert prepare_data.main(f"{tmp_path}/a.txt --tokenizer {words.name} --output_dir {tmp_path}/s".split()) == 0
    for name, ids in ("val_000000", [END, *IDS[:19]]), ("train_000001", IDS[19:]):
        assert (tmp_path / f"s/a_{name}.bin").read_bytes() == llama_3_shard(tmp_path / "x", ids).read_bytes()


def test_the_fingerprint_tells_ids_apart_by_their_upper_half(tmp_path):
    shards = [data.open_shard(llama_3_shard(tmp_path / f"{top}", [1, 2, top + 3])) for top in (0, 65536)]
    assert len({data.Dataset([shard], 2, V).fingerprint for shard in shards}) == 2


def test_a_run_on_a_llama_3_shard_has_the_loss_of_those_ids_and_resumes(tmp_path):
    ids = 128000 - 300 * patterned(400)
    options = f"{SMALL} --config V=128256 --shuffle 0 --input_bin {llama_3_shard(tmp_path / 'a.bin', ids)}"
    train(f"{options} --num_iterations 1 --learning_rate 0", tmp_path / "run")
    batch = torch.from_numpy(ids).unfold(0, 9, 8)[12:24]
    expected = train_gpt2.token_losses(llmpy.load(tmp_path / "run", device="cpu"), batch).mean().item()
    assert train("--resume 1 --device cpu --num_iterations 2", tmp_path / "run")[1] == pytest.approx(expected, abs=1e-5)


def test_shards_of_16_bits_cannot_be_from_a_larger_vocabulary(words, tmp_path):
    with pytest.raises(llmpy.UserError, match="has 16-bit ids"):
        opened(words, f"--input_bin {write_shard(tmp_path / 'a.bin', patterned(400))}")


@pytest.mark.parametrize("size, rows", [(257, 512), (65536, 512), (128256, 256), (151936, 256), slow(V, 128)])
def test_the_loss_chunk_follows_the_vocabulary(size, rows, tmp_path):
    config = Config(1, 1, 8, size)
    assert settings_for(config).loss_chunk == rows and settings_for(config, "--loss_chunk 999").loss_chunk == 999
    with fake_cuda.gpu() as gpu:
        assert settings_for(config, device=gpu).loss_chunk == 16 * rows
    if size > 150000:
        assert run(f"--device cpu --config V={size} --plan 1 --output_dir {tmp_path}") == 0
        assert json.loads((tmp_path / "plan.json").read_text())["parts"]["loss chunk"] in (0, 4 * rows * config.Vp)


def test_a_larger_vocabulary_is_refused(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "vocab_size": V + 1}))
    assert "V = 262145, outside 1 to 262144" in refusal(f"--model {tmp_path} --plan 1", capsys)
