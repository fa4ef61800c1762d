"""Reading a diffusers folder."""

import json
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from trainer.errors import BadInput
from trainer.families.base import Config, Configs
from trainer.files import read_text
from trainer.weights import LazyTensor, open_safetensors

CONFIG_FILES = {
    "model_index": "model_index.json",
    "scheduler": "scheduler/scheduler_config.json",
    **{name: f"{name}/config.json" for name in ("transformer", "unet", "vae", "text_encoder", "text_encoder_2")},
}
_LARGEST_CONFIG = 10_000_000
_WEIGHT_FILE = re.compile(
    r"(diffusion_pytorch_model|pytorch_model|model)(-\d+-of-\d+)?(\.(?P<variant>\w+))?(-\d+-of-\d+)?"
    r"\.(?P<kind>safetensors|bin)"
)


def read_configs(folder: Path) -> Configs:
    if not (folder / CONFIG_FILES["model_index"]).is_file():
        raise BadInput(f"{folder} has no model_index.json.", "Name the folder that holds the whole diffusers pipeline.")
    return {name: read_config(folder / file) for name, file in CONFIG_FILES.items() if (folder / file).is_file()}


def read_config(path: Path) -> Config:
    try:
        return dict(json.loads(read_text(path, _LARGEST_CONFIG)))
    except (ValueError, TypeError) as error:
        raise BadInput(f"{path} is not a valid config: {error}.", "Download or copy it again.") from None


def choose_weight_files(names: list[str], variant: str | None) -> list[str]:
    """Of one component's files: safetensors before pickles, then the wanted variant, the plain files, any other."""
    sets: dict[tuple, list[str]] = {}
    for name in sorted(names):
        if match := _WEIGHT_FILE.fullmatch(name):
            rank = (match["kind"] == "bin", match["variant"] != variant, match["variant"] or "")
            sets.setdefault(rank, []).append(name)
    return sets[min(sets)] if sets else []


def variant_of(name: str) -> str | None:
    match = _WEIGHT_FILE.fullmatch(name)
    return match["variant"] if match else None


def weight_files(folder: Path, variant: str | None) -> list[Path]:
    return [folder / name for name in choose_weight_files([path.name for path in folder.glob("*")], variant)]


def read_weights(folder: Path, variant: str | None) -> dict[str, LazyTensor]:
    files = weight_files(folder, variant)
    if not files:
        raise BadInput(f"{folder} holds no weights.", "Configs alone are enough for preflight, but not for this.")
    tensors: dict[str, LazyTensor] = {}
    for file in files:
        tensors |= _read_pickle(file) if file.suffix == ".bin" else open_safetensors(file)[0]
    return tensors


def read_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "spiece.model")):
        raise BadInput(f"{folder} holds no tokenizer.", "Download the model again, with its tokenizer folders.")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise BadInput(f"The tokenizer in {folder} cannot be read: {error}", "Download or copy it again.") from None


def _read_pickle(path: Path) -> dict[str, LazyTensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return {name: LazyTensor.of(tensor) for name, tensor in tensors.items()}
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, AttributeError):
        raise BadInput(
            f"{path} is damaged, or holds more than plain tensors and is not safe to load.",
            "Use the model's .safetensors files.",
        ) from None
