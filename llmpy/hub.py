"""Files from the Hugging Face hub or from a local folder, with clear errors."""

import os
import re
from pathlib import Path

from dist import UserError

HUB_ID = re.compile(r"(?!.*(--|\.\.))\w[\w.-]{,95}(/[\w.-]{1,96})?")
OPENAI_MODELS = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")


def is_openais(name: str) -> bool:
    """Whether this names one of OpenAI's models. As in transformers, a folder of the same name comes first."""
    return name in OPENAI_MODELS and not (Path(name) / "config.json").exists()


def fetch(repo: str, name: str, repo_type: str = "model") -> Path:
    """A local path to file `name` of `repo`, which is a folder or a hub id. The hub is asked only once for a file."""
    if Path(repo).is_dir():
        if not (Path(repo) / name).is_file():
            raise UserError(f"the folder {repo} has no {name}; give a folder with config.json and the weights")
        return Path(repo) / name

    import huggingface_hub  # slow to import, and most runs never need it

    try:
        cached = huggingface_hub.try_to_load_from_cache(repo, name, repo_type=repo_type)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(repo, name, repo_type=repo_type))
    except Exception as error:  # the client raises its own errors, its HTTP library's and the system's
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"cannot download {name} of {repo} from the Hugging Face hub ({reason}); check the name and the network"
        ) from error


def fetch_existing(repo: str, names: list[str]) -> tuple[dict[str, Path], str]:
    """The files that exist, and an error message or "". If the hub does not answer, only cached files are found."""
    if Path(repo).is_dir():
        return {name: Path(repo) / name for name in names if os.path.lexists(Path(repo) / name)}, ""

    import huggingface_hub

    found, failure = dict[str, Path](), ""
    for name in names:
        cached = huggingface_hub.try_to_load_from_cache(repo, name)  # None if the hub has never been asked
        if isinstance(cached, str) or (cached is None and not failure):
            try:
                found[name] = fetch(repo, name)
            except UserError as error:
                failure = "" if _is_absent(error) else str(error)
    return found, failure


def _is_absent(error: BaseException | None) -> bool:
    """The client raises the same error for a mirror's 404 as for a dead network, so look at the error's cause."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return error is not None and (status == 404 or _is_absent(error.__cause__))
