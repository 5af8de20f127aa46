"""The runs that each release stored still open and resume.

Each folder is a six-step run without its last checkpoint, with the paths of its data made relative. run/ and table_run/
are from 4f80e46. e86acbd/edited_run/ was trained with that release's dev/patches/rope.patch.
"""

import io
import json
import shutil
import subprocess
import tarfile

import pytest
import tokenizers

import llmpy
from tests import published
from tests.chat_models import assistant, user
from tests.editing import checkout, edit_file, patched
from tests.helpers import ROOT, SMALL, as_table, json_lines, refusal, train, metrics, patterned, python, write_shard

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


def test_the_stored_run_that_read_its_table_as_text_goes_on_with_its_rows(tmp_path, capsys):
    folder = shutil.copytree(RELEASED / "table_run", tmp_path / "run")
    (tmp_path / "a.csv").write_text(as_table([{"id": i, "text": f"Row {i}"} for i in range(99)]))
    before = metrics(folder)
    losses = train(f"--resume 1 --device cpu --input_text {tmp_path / 'a.csv'}", folder)
    assert losses[:2] == before[:2] and len(losses) == 6 and "goes on with the right reading" in capsys.readouterr().err


def test_an_export_of_a_stored_run_gives_transformers_4_no_token_types(tmp_path):
    llmpy.export(RELEASED / "e86acbd/tokenizer_run", tmp_path)
    assert "token_type_ids" not in json.loads((tmp_path / "tokenizer_config.json").read_text())["model_input_names"]


@pytest.fixture(scope="module")
def a338ae4(tmp_path_factory):
    archive = subprocess.run(["git", "archive", "a338ae4"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path_factory.mktemp("a338ae4"), filter="data")
    return folder


def table(word):
    return as_table([{"text": f"{word} number {i}"} for i in range(40)])


def chats(exchanges):
    return json_lines({"messages": [user(f"q{i}"), assistant("a")] * (1 + i % exchanges)} for i in range(40))


@pytest.mark.parametrize(
    "files, options",
    [
        ({"trainset.csv": table("Train"), "testset.csv": table("Test")}, ""),
        ({"a.jsonl": chats(1)}, "--total_batch_size 192"),
        ({"a.jsonl": chats(3)}, "--loss_on answers --sequence_length 48"),
        ({"a.csv": table("Der Bär")}, "--tokenizer {}/tokenizer.json"),
        ({"a.jsonl": chats(1).replace("{", '{"system_prompt": "s", ', 1)}, "--loss_on answers --sequence_length 48"),
    ],
    ids=["test set", "chats", "long chats", "no end", "system prompt"],
)
def test_a_run_whose_files_were_misread_says_so_and_goes_on(files, options, a338ae4, tmp_path, capsys):
    (tmp_path / "set").mkdir()
    for name, content in files.items():
        (tmp_path / "set" / name).write_text(content, "utf-8")
    published.llama_like().save(str(tmp_path / "tokenizer.json"))
    folder, options = tmp_path / "run", f"{SMALL} --input_text {tmp_path / 'set'} {options.format(tmp_path)}"
    python(f"train_gpt2.py {options} --num_iterations 4 --checkpoint_every 2 --output_dir {folder}", a338ae4)
    before = metrics(folder)
    shutil.rmtree(folder / "step_000004")
    after, error = train("--resume 1 --device cpu", folder), capsys.readouterr().err
    assert "by other rules" in error and "blown up" not in error
    assert after[:2] == before[:2] and len(after) == 4 and after[2] != before[2]
    assert len(train("--resume 1 --device cpu --num_iterations 5", folder)) == 5
    assert "right reading" not in capsys.readouterr().err


def test_a_run_whose_splits_were_read_rightly_refuses_a_changed_file(a338ae4, tmp_path, capsys):
    (folder := tmp_path / "set").mkdir()
    for name in "train", "val", "test":
        (folder / f"{name}.csv").write_text(table(name))
    python(f"train_gpt2.py {SMALL} --input_text {folder} --num_iterations 2 --output_dir {tmp_path / 'run'}", a338ae4)
    assert len(train("--resume 1 --device cpu --num_iterations 3", shutil.copytree(tmp_path / "run", tmp_path / "a"))) == 3
    (folder / "train.csv").write_text(table("other"))
    assert "is not what" in refusal(f"--resume 1 --device cpu --output_dir {tmp_path / 'run'}", capsys)


def test_a_run_on_chats_as_text_may_drop_its_text_template(a338ae4, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(chats(3))
    options = f"{SMALL} --input_text {tmp_path / 'a.jsonl'} --output_dir {tmp_path / 'run'}"
    python(f"train_gpt2.py {options} --num_iterations 2 --text_template 'Chat: {{messages}}'", a338ae4)
    resuming = "--device cpu --num_iterations 3 --resume 1 --text_template ''"
    assert len(train(resuming, tmp_path / "run")) == 3 and "12 conversations of up to" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["llama_run", "chat_run"])
def test_a_stored_run_still_refuses_files_that_have_changed(name, tmp_path, monkeypatch, capsys):
    shutil.copytree(RELEASED / "a338ae4" / name, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("Die Brücke. " * 99, "utf-8")
    (tmp_path / "chats.jsonl").write_text(chats(1))
    assert "is not what" in refusal("--resume 1 --device cpu --output_dir run", capsys)


def test_a_run_of_an_edited_trainer_resumes_once_the_edit_is_made_again(a338ae4, tokens, tmp_path):
    old, new = shutil.copytree(a338ae4, tmp_path / "old"), tmp_path / "new"
    edit_file(old / "train_gpt2.py", "    return lnf\n", "    return lnf * 0.5\n")
    python(f"train_gpt2.py {tokens} --num_iterations 4 --checkpoint_every 2 --output_dir {tmp_path / 'run'}", old)
    before = metrics(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/step_000004")
    new.mkdir()
    assert "different code in forward" in python(f"train_gpt2.py --resume 1 --output_dir {tmp_path / 'run'}", checkout(new), 1)
    edit_file(new / "train_gpt2.py", "    return lnf\n", "    return lnf * 0.5\n")
    output = python(f"train_gpt2.py --resume 1 --device cpu --output_dir {tmp_path / 'run'}", new)
    assert metrics(tmp_path / "run") == pytest.approx(before, abs=1e-5) and "different code" not in output
