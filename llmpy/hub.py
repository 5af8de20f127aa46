"""Files from the Hugging Face hub or from a local folder. The hub's library decides about caches and revisions."""

import os
import re
from contextlib import suppress
from pathlib import Path

from dist import UserError

HUB_ID = re.compile(r"(?!.*(--|\.\.))\w[\w.-]{,95}(/[\w.-]{1,96})?")
OPENAI_MODELS = {"gpt2": "d12", "gpt2-medium": "d24", "gpt2-large": "d36", "gpt2-xl": "d48"}  # each with its shape


class FileIsAbsent(UserError):
    pass


def is_openais(name: str) -> bool:
    """Whether this names one of OpenAI's models. As in transformers, a folder of the same name comes first."""
    return name in OPENAI_MODELS and not (Path(name) / "config.json").exists()


def refuse_lfs_pointer(path: Path) -> None:
    """A clone that is made without Git LFS has a few lines of text in place of each large file."""
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs."):
        fix = "install Git LFS and run git lfs pull in that repository, or download the file itself"
        raise UserError(f"{path} is a Git LFS pointer, and not the file that it stands for; {fix}")


def fetch(repo: str, name: str, repo_type: str = "model", *, prefer_cache: bool = False) -> Path:
    """A local path to a file of `repo`, a folder or a hub id. Unless `prefer_cache`, it is of the newest revision."""
    if Path(repo).is_dir():
        if not os.path.lexists(Path(repo) / name):
            raise FileIsAbsent(f"the folder {repo} has no {name}; copy or download that file again")
        return Path(repo) / name

    import huggingface_hub  # slow to import, and most runs never need it

    is_known = False  # whether the cache has the file, or has noted that it is absent
    try:
        is_known = prefer_cache and bool(huggingface_hub.try_to_load_from_cache(repo, name, repo_type=repo_type))
        return Path(huggingface_hub.hf_hub_download(repo, name, repo_type=repo_type, local_files_only=is_known))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        responses = [getattr(x, "response", None) for x in (error, error.__cause__)]
        status = next((x.status_code for x in responses if x is not None), 0)
        fix = "check the network, and that the hub's cache has room (HF_HOME says where that is)"
        if status in (401, 403, 404):
            gated = ". If it is private or gated, ask for access on its page, and log in with hf auth login"
            fix = "check the name" + (gated if "/" in repo else "")  # a private or gated name has an owner
        reason = f"it answers {status}" if status else " ".join(str(error).split())
        kind = FileIsAbsent if status == 404 or is_known else UserError
        raise kind(f"cannot download {name} of {repo} from the Hugging Face hub ({reason}); {fix}") from error


def list_files(repo: str) -> list[str]:
    """The visible files of a folder or a hub id, for a message. Empty if the hub does not answer."""
    import huggingface_hub

    with suppress(Exception):
        names = os.listdir(repo) if Path(repo).is_dir() else huggingface_hub.list_repo_files(repo)
        return sorted(name for name in names if not name.startswith("."))
    return []


def fetch_existing(repo: str, names: list[str], first_only: bool = False) -> tuple[dict[str, Path], str]:
    """Those of these files that exist, of the revision that `fetch` last saw; and why a download failed, or ""."""
    found, failure = dict[str, Path](), ""
    for name in names:
        try:
            if not (found and first_only):
                found[name] = fetch(repo, name, prefer_cache=True)
        except UserError as error:
            failure = failure if isinstance(error, FileIsAbsent) else str(error)
    return found, failure
