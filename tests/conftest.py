import functools
import gc
import hashlib
import os
import urllib.request
import zipfile
from pathlib import Path

import pytest
import torch

from dist import UserError
from llmpy import hub, machine

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers share the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

machine.matmul_ceiling = functools.cache(machine.matmul_ceiling)  # each run would spend 0.3 s on timing it

SHAKESPEARE = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"


def pytest_configure(config):
    """The tests expect the CPU, also where they name no device. So only `pytest -m gpu` sees the machine's GPUs."""
    if config.getoption("markexpr") != "gpu":
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of PyTorch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and pytest -m gpu")
    if item.get_closest_marker("hub"):
        try:
            hub.fetch("openai-community/gpt2", "vocab.json")
        except UserError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shakespeare(tmp_path_factory):
    path = Path(os.environ.get("LLMPY_TEST_DATA", "")) / "tiny_shakespeare.txt"
    if not path.exists():
        path = tmp_path_factory.mktemp("data") / path.name
        try:
            with urllib.request.urlopen(SHAKESPEARE, timeout=20) as response:
                path.write_bytes(response.read())
        except OSError as error:
            pytest.skip(f"Tiny Shakespeare is not in $LLMPY_TEST_DATA and did not download: {error}")
    assert hashlib.sha256(path.read_bytes()).hexdigest().startswith("86c4e6aa9db7c042ec79f339dcb96d42")
    return path.resolve()


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """A folder that the wheel has been unpacked into, as pip would."""
    from tests.editing import clone
    from tests.helpers import python

    folder = tmp_path_factory.mktemp("wheel")
    clone(folder / "source")
    python(f"-m hatchling build -t wheel -d {folder}", cwd=folder / "source")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as built:
        assert len(built.namelist()) == len(set(built.namelist()))
        built.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def tokens(tmp_path):
    """Flags for a small run on two shards of byte tokens with a pattern to learn."""
    from tests.helpers import SMALL, patterned, write_shard

    train, val = write_shard(tmp_path / "train.bin", patterned(4000)), write_shard(tmp_path / "val.bin", patterned(500))
    return f"{SMALL} --input_bin {train} --input_val_bin {val}"


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """A run that knows one document by heart."""
    from tests.helpers import SMALL, train

    folder = tmp_path_factory.mktemp("reciter")
    (folder / "a.jsonl").write_text('{"text": "Q:\\nabcdef"}\n' * 99)
    options = f"{SMALL} --n_embd 32 --sequence_length 7 --num_iterations 80 --learning_rate 0.01"
    train(f"{options} --input_text {folder / 'a.jsonl'}", folder / "run")
    return folder


@pytest.fixture(scope="session")
def llamas(tmp_path_factory):
    """A folder with each model of tests/llamas.py."""
    from tests.helpers import python

    python(f"-m tests.llamas {(folder := tmp_path_factory.mktemp('llamas'))}")
    return folder


@pytest.fixture(scope="session")
def chat_models(tmp_path_factory):
    """A folder with each model of tests/chat_models.py."""
    from tests.helpers import python

    python(f"-m tests.chat_models {(folder := tmp_path_factory.mktemp('chat_models'))}")
    return folder
