"""The cache of tokens is private, and holds only whole entries."""

import errno
import os
import stat

import pytest

from dist import UserError
from llmpy.cache import write_once
from tests.helpers import BOOK, SMALL, json_lines, run


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = os.umask(0)
    yield tmp_path / "llmpy"
    os.umask(before)


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_only_its_owner_can_read_it(name, cache, tmp_path, capsys):
    chats = json_lines({"prompt": str(i), "completion": "b"} for i in range(20))
    (tmp_path / name).write_text(BOOK if name == "a.txt" else chats, "utf-8")
    options = f"{SMALL} --sequence_length 32 --num_iterations 1 --input_text {tmp_path / name}"
    assert run(options) == 0 and "tokenizing" in capsys.readouterr().err
    assert modes(cache) == {0o700} and modes(*cache.iterdir()) == {0o600}

    cache.chmod(0o755)  # as earlier releases left it
    for path in cache.iterdir():
        path.chmod(0o644)
    assert run(options) == 0 and "tokenizing" not in capsys.readouterr().err
    assert modes(cache) == {0o700} and modes(*(path for path in cache.iterdir() if path.stat().st_size)) == {0o600}


def test_a_failed_entry_gives_its_room_back(cache):
    def on_a_full_disk(out):
        out.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match="No space left.*XDG_CACHE_HOME"):
        write_once(["key"], on_a_full_disk)
    assert not any(path.stat().st_size for path in cache.iterdir())
    path, size = write_once(["key"], lambda out: out.write(b"whole"))
    assert (path.read_bytes(), size) == (b"whole", 5) and write_once(["key"], on_a_full_disk) == (path, 5)
