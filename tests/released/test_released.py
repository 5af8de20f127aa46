"""The runs that each release stored still open and resume.

Each folder is a six-step run without its last checkpoint, with the paths of its data made relative. run/ and table_run/
are from 4f80e46. e86acbd/edited_run/ was trained with that release's dev/patches/rope.patch.
"""

import shutil

import pytest
import tokenizers

import llmpy
from tests.editing import checkout, patched
from tests.helpers import ROOT, metrics, patterned, python, write_shard

RELEASED = ROOT / "tests/released"
RUNS = ["run", "e86acbd/muon_run", "e86acbd/tokenizer_run", "e86acbd/edited_run"]
RUNS += ["a338ae4/llama_run", "a338ae4/chat_run", "a338ae4/file_run"]


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_along_its_curve(name, tmp_path):
    folder = shutil.copytree(RELEASED / name, tmp_path / "run")
    write_shard(tmp_path / "train.bin", patterned(4000))
    shutil.copy(RELEASED / "e86acbd/text.txt", tmp_path)
    shutil.copy(RELEASED / "a338ae4/chats.jsonl", tmp_path)
    patched(tmp_path, "rope") if "edited" in name else checkout(tmp_path)
    architecture = "--architecture run/step_000003/source/leaky.py" if "file" in name else ""
    output = python(f"train_gpt2.py --resume 1 --device cpu --output_dir run {architecture}", tmp_path)
    for key in "loss", "val_loss":
        assert metrics(folder, key) == pytest.approx(metrics(RELEASED / name, key), abs=1e-5)
    assert len(metrics(folder)) == 6 and metrics(folder, "ms")[:3] == metrics(RELEASED / name, "ms")[:3]
    assert "warning" not in output or "edited" in name


def test_a_stored_run_still_has_its_own_tokenizer():
    saved, words = RELEASED / "e86acbd/tokenizer_run/step_000003", "Die Brücke ist groß"
    expected = tokenizers.Tokenizer.from_file(str(saved / "tokenizer.json")).encode(words).ids
    assert llmpy.load(saved, device="cpu").tokenizer.encode(words).tolist() == expected and max(expected) > 256


def test_a_stored_edited_model_is_not_taken_for_gpt2():
    with pytest.raises(llmpy.UserError, match="weight wpe is absent there"):
        llmpy.load(RELEASED / "e86acbd/edited_run", device="cpu")
