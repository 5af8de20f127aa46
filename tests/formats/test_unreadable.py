"""A model that cannot be read gets advice that leads somewhere."""

import pytest
import torch

from tests.fake_hub import fake_hub
from tests.helpers import SMALL, python, refusal, run

LLAMA2C = {"model": {"output.weight": torch.ones(2)}, "model_args": {"dim": 8, "n_layers": 1, "n_kv_heads": 1}}


@pytest.mark.parametrize(
    "name, content, in_the_folder, as_a_file",
    [
        ("model.pth", {"blocks.0.w": torch.ones(2)}, "holds model.pth,", "PyTorch file with blocks.0.w,"),
        ("ckpt.pt", LLAMA2C, "dim, n_layers, n_kv_heads", "dim, n_layers, n_kv_heads"),
        ("model.gguf", b"GGUF\3\0\0\0", "holds model.gguf,", "is a single file"),
    ],
)
def test_one_message_lists_what_was_found_and_what_is_read(name, content, in_the_folder, as_a_file, tmp_path, capsys):
    (tmp_path / name).write_bytes(content) if isinstance(content, bytes) else torch.save(content, tmp_path / name)
    folder, file = (refusal(f"--model {x} --inference_only 1", capsys) for x in (tmp_path, tmp_path / name))
    assert in_the_folder in folder and as_a_file in file
    assert folder.partition("It reads:")[2] == file.partition("It reads:")[2] and "Convert any other" in file


def test_a_name_that_is_no_preset_is_not_told_to_log_in(tmp_path, capsys):
    assert "use --model d6 --n_layer 4" in refusal("--model d4", capsys)
    assert "use --model d6 --architecture qwen3" in refusal("--model qwen3", capsys)
    with fake_hub(tmp_path) as env:  # it answers 401 for "gated", as the hub does for a name that does not exist
        output = python("train_gpt2.py --model gated", status=1, HF_HOME=str(tmp_path / "hf"), **env)
    assert "it answers 401" in output and "use tiny, d6" in output and "log in" not in output


def test_a_longer_context_is_told_of_the_flag_only_where_that_works(llamas, chat_models, tokens, capsys):
    longer = f"{tokens} --sequence_length 2048 --batch_size 1 --num_iterations 1 --input_val_bin ''"
    assert "--config maxT=2048" in refusal(longer, capsys) and run(f"{longer} --config maxT=2048") == 0
    stored = f"{tokens.replace(SMALL, '')} --sequence_length 300 --model"
    assert "--config maxT=300" in refusal(f"{stored} {llamas / 'tied'}", capsys)
    assert "--config" not in refusal(f"{stored} {chat_models / 'gpt2'}", capsys)
