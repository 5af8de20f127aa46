"""Files from the Hugging Face hub or from a local folder, with clear errors."""

import os
import re
from contextlib import suppress
from pathlib import Path

from dist import UserError

HUB_ID = re.compile(r"(?!.*(--|\.\.))\w[\w.-]{,95}(/[\w.-]{1,96})?")
OPENAI_MODELS = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")


def is_openais(name: str) -> bool:
    """Whether this names one of OpenAI's models. As in transformers, a folder of the same name comes first."""
    return name in OPENAI_MODELS and not (Path(name) / "config.json").exists()


def is_lfs_pointer(path: Path) -> bool:
    """A clone that is made without Git LFS has a few lines of text in place of each large file."""
    with suppress(OSError):  # the file's own reader reports a failure to open it
        small = path.is_file() and path.stat().st_size < 1024  # a pipe must not be read
        return small and path.read_bytes().startswith(b"version https://git-lfs.github.com/spec/")
    return False


def refuse_lfs_pointer(path: Path) -> None:
    if is_lfs_pointer(path):
        fix = "install Git LFS and run git lfs pull in that repository, or download the file itself"
        raise UserError(f"{path} is a Git LFS pointer, and not the file that it stands for; {fix}")


def refuse_cache_folder(path: Path) -> None:
    """A repository's folder in the hub's cache holds each file under its hash, and perhaps several revisions."""
    if (path / "blobs").is_dir() and (revision := next(path.glob("snapshots/*"), None)):
        raise UserError(f"{path} is a folder of the Hugging Face cache; give one revision in it, such as {revision}")


def fetch(repo: str, name: str, repo_type: str = "model", *, prefer_cache: bool = False) -> Path:
    """A local path to file `name` of `repo`, which is a folder or a hub id.

    The hub's library checks for a newer revision, and uses its cache if the hub does not answer. With `prefer_cache`,
    a file that is in the cache is taken without that check.
    """
    if Path(repo).is_dir():
        if not (Path(repo) / name).is_file():
            raise UserError(f"the folder {repo} has no {name}; give a folder with config.json and the weights")
        return Path(repo) / name

    import huggingface_hub  # slow to import, and most runs never need it

    try:
        cached = prefer_cache and huggingface_hub.try_to_load_from_cache(repo, name, repo_type=repo_type)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(repo, name, repo_type=repo_type))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        reason = " ".join(str(error).split()) or type(error).__name__
        fix = "check the network, and that the hub's cache has room (HF_HOME says where that is)"
        if (status := _status(error)) in (401, 403, 404):
            fix = "check the name. If it is private or gated, ask for access on its page, and log in with hf auth login"
            reason = reason if hasattr(error, "response") else f"it answers {status}"  # the client blames the network
        raise UserError(f"cannot download {name} of {repo} from the Hugging Face hub ({reason}); {fix}") from error


def refresh(repo: str, names: list[str]) -> None:
    """Asks the hub for one of these files. That moves the cache to the newest revision of all the files."""
    import huggingface_hub

    cached = [name for name in names if isinstance(huggingface_hub.try_to_load_from_cache(repo, name), str)]
    with suppress(UserError):
        fetch(repo, (cached or names)[0])


def fetch_existing(repo: str, names: list[str], first_only: bool = False) -> tuple[dict[str, Path], str]:
    """The files that exist, and an error message or "". After a download has failed, only cached files are found.

    The files are of the revision that the hub last reported, so call `fetch` or `refresh` first.
    """
    if Path(repo).is_dir():
        there = [name for name in names if os.path.lexists(Path(repo) / name)]
        return {name: Path(repo) / name for name in (there[:1] if first_only else there)}, ""

    import huggingface_hub
    from huggingface_hub.errors import RepositoryNotFoundError

    found, failure = dict[str, Path](), ""
    for name in names:
        cached = huggingface_hub.try_to_load_from_cache(repo, name)  # None if the hub has never been asked
        if isinstance(cached, str) or (cached is None and not failure):
            try:
                found[name] = fetch(repo, name, prefer_cache=True)
            except UserError as error:
                absent = _status(error) == 404 and not isinstance(error.__cause__, RepositoryNotFoundError)
                failure = "" if absent else str(error)
        if found and first_only:
            break
    return found, failure


def _status(error: BaseException | None) -> int | None:
    """The HTTP status of an error or of its cause. The client reports a mirror's 404 as a failure of the network."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)
