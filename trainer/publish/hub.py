"""Uploads a run's results. Only what is listed here leaves the machine."""

import json
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from trainer.errors import BadInput, Failure
from trainer.publish.card import KOHYA_FILE, LORA_FILE, card_text, shown_samples
from trainer.recipe.reader import read_recipe
from trainer.recipe.schema import Hub

_PIPELINE_FILE = re.compile(
    r"model_index\.json|\w+/(\w*config\.json|\w[\w.-]*\.safetensors(\.index\.json)?"
    r"|(tokenizer|vocab|special_tokens_map|added_tokens)\.json|merges\.txt|\w+\.model)"
)
_ORIGIN_KEYS = re.compile(r"_?name_or_path|\w+_file")


def check_hub(hub: Hub | None) -> None:
    if hub is None:
        return
    if hub.repo is not None:
        try:
            validate_repo_id(hub.repo)
        except HFValidationError:
            raise BadInput(
                f"hub.repo is {hub.repo!r}, which is not a repository's name.",
                "Write `name` or `account/name`, in letters, digits, `-`, `_` and `.`.",
            ) from None
    if not huggingface_hub.get_token():
        raise BadInput(
            "The recipe asks for an upload, but this machine is not logged in to the hub.",
            "Run `hf auth login` or set HF_TOKEN, or take `hub` out of the recipe.",
        )


def upload(folder: Path, hub: Hub) -> str:
    """Makes one commit, and returns the repository's address."""
    check_hub(hub)
    files, api = _results(folder), huggingface_hub.HfApi()
    repo = hub.repo or re.sub(r"[^A-Za-z0-9_]+", "-", folder.resolve().name)[:96].strip("-") or "fitbooth-run"
    try:
        address = api.create_repo(repo, private=hub.private, exist_ok=True)
        repo = address.repo_id
        if hub.private and not api.model_info(repo).private:
            raise BadInput(
                f"{repo} already exists and is public, so nothing was uploaded.",
                "Name another hub.repo, or set hub.private to false, and run the same train command again.",
            )
        files["README.md"] = card_text(folder, repo).encode()
        additions = [huggingface_hub.CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(repo, additions, commit_message="Upload with fitbooth")
    except Failure:
        raise
    except Exception as error:  # the hub's client raises its transport's own types too
        raise Failure(
            f"The upload to {repo} failed. {type(error).__name__}: {error}",
            f"Everything is still in {folder}. Check the connection and that your token may write, "
            "then run the same train command again: it retries the upload without training.",
        ) from None
    return str(address)


def _results(folder: Path) -> dict[str, Path | bytes]:
    if read_recipe(folder / "recipe.yaml").method == "lora":
        needed, weights = folder / LORA_FILE, [folder / LORA_FILE, folder / KOHYA_FILE]
    else:
        model = folder / "model"
        needed = model / "model_index.json"
        weights = [path for path in model.rglob("*") if _PIPELINE_FILE.fullmatch(path.relative_to(model).as_posix())]
    if not needed.is_file():
        raise BadInput(f"{needed} is missing, so there is nothing to upload.", "Run the train command to its end.")
    paths = [*filter(Path.is_file, sorted(weights)), *(sample.path for sample in shown_samples(folder))]
    return {path.relative_to(folder).as_posix(): _without_origin(path) for path in paths}


def _without_origin(path: Path) -> Path | bytes:
    """The libraries note in a config where they loaded it from."""
    if not path.name.endswith(("config.json", "model_index.json")):
        return path
    config = json.loads(path.read_bytes())
    return json.dumps({k: v for k, v in config.items() if not _ORIGIN_KEYS.fullmatch(k)}, indent=2).encode()
