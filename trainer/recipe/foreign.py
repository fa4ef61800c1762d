"""Files that people hand over as a recipe, and that are another program's."""

import re
import shlex
from pathlib import Path

from trainer import run_files
from trainer.errors import BadInput

_START_AFRESH = "`fitbooth init PHOTOS` writes a recipe for your pictures, and docs/recipe.md lists the keys."
_TOML_LINE = re.compile(r"^(\[\[?[\w.\" -]+\]\]?\s*$|[\w.\"-]+[ \t]*=)", re.MULTILINE)
_COMMAND_LINE = re.compile(r"^[^#\n]*\b(accelerate launch|python3?)\b.*\w\.py\b", re.MULTILINE)
# By the top-level keys that each always has.
_OWNERS = {
    ("job", "config"): "an ai-toolkit job",
    ("training_method", "base_model_name"): "a OneTrainer config",
    ("pretrained_model_name_or_path", "train_data_dir"): "a kohya config",
    ("network_dim", "network_alpha"): "a kohya config",
}


def refuse_foreign_text(path: Path, text: str) -> None:
    """For text that is not a YAML mapping. Returns if it is of no known kind."""
    if re.search(r"^(model|output_dir|data):", text, re.MULTILINE):
        return
    if _COMMAND_LINE.search(text):
        raise BadInput(
            f"{path} holds a command line, not a recipe.",
            f"`fitbooth script` runs the command lines of diffusers' and kohya's scripts. Otherwise, {_START_AFRESH}",
        )
    if _TOML_LINE.search(text) or (path.suffix.lower() == ".toml" and text.strip()):
        raise BadInput(
            f"{path} is TOML, as kohya's and other trainers' config files are. A recipe is YAML, with keys of its own.",
            _import_it(path),
        )


def refuse_foreign_keys(path: Path, values: dict) -> None:
    """Spares the user a list of every key in another program's YAML or JSON file."""
    if "model" in values and "data" in values:
        return
    if "compute_environment" in values and "distributed_type" in values:
        raise BadInput(
            f"{path} is a config file of accelerate's, not a recipe.",
            f"It goes before the command: accelerate launch --config_file {path} -m trainer train RECIPE.",
        )
    for marks, owner in _OWNERS.items():
        if all(mark in values for mark in marks):
            raise BadInput(f"{path} is {owner}, not a recipe.", _import_it(path))


def _import_it(path: Path) -> str:
    config, recipe = (shlex.quote(name) for name in (path.as_posix(), f"{path.stem}.{run_files.RECIPE}"))
    return f"Turn it into one: fitbooth import {config} --out {recipe}"
