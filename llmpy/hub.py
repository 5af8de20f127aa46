"""Files from the Hugging Face hub or from a local folder, with failures put into words."""

from pathlib import Path

from dist import UserError


def fetch(repo: str, name: str, repo_type: str = "model") -> Path:
    """A local path to file `name` of `repo`, which is a folder or a hub id. The hub is asked only once for a file."""
    if Path(repo).is_dir():
        if not (Path(repo) / name).is_file():
            raise UserError(f"the folder {repo} has no {name}; give a folder with config.json and model.safetensors")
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
