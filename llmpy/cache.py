"""The folder in which tokens and converted tokenizers are kept between runs."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from dist import UserError


def write_once(key: list[Any], write: Callable[[IO[bytes]], Any]) -> tuple[Path, Any]:
    """The file for this key, and the JSON value that `write` returned for it. One process on a node writes it."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmpy"
    cached = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.bin"
    partial, about = cached.with_suffix(".partial"), cached.with_suffix(".json")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)  # the tokens of a private file are as private as the file
        with FileLock(cached.with_suffix(".lock"), mode=0o600), ExitStack() as cleanup:
            cleanup.callback(partial.unlink, missing_ok=True)  # it may have filled the disk
            if not (cached.exists() and about.exists() and about.stat().st_size):
                with open(partial, "wb") as out:
                    about.write_text(json.dumps(write(out)))
                    out.flush()
                    os.fsync(out.fileno())
                partial.replace(cached)
            for path in cached, about:
                path.chmod(0o600)
            return cached, json.loads(about.read_bytes())
    except OSError as error:
        raise UserError(f"cannot write to the cache {folder}: {error}; make room, or set XDG_CACHE_HOME") from error
