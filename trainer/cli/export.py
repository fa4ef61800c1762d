"""`fitbooth export`. It imports torch only once the arguments are known to be good."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ValidationError

from trainer.errors import BadInput
from trainer.recipe.reader import read_recipe
from trainer.recipe.schema import Base
from trainer.terminal import say

if TYPE_CHECKING:
    from trainer.models.model import Model

_FULL_CHECKPOINT = "weights.safetensors"


class Format(StrEnum):
    kohya = "kohya"
    diffusers = "diffusers"
    merged = "merged"


def export(
    source: Annotated[
        Path, typer.Argument(metavar="RUN_OR_FILE", help="A run's folder, one of its checkpoints, or a LoRA file.")
    ],
    kind: Annotated[Format, typer.Option("--format", help="kohya: ComfyUI, A1111, Forge. merged: a whole model.")],
    out: Annotated[Path, typer.Option(help="A .safetensors file or, for a whole model, a new folder.")],
    model: Annotated[str | None, typer.Option(help="The base model. Default: the run's.")] = None,
    base: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A key of the recipe's `base`, such as vae=FILE.")
    ] = None,
    strength: Annotated[float, typer.Option(help="Scales the LoRA's effect.")] = 1.0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out if it is a file.")] = False,
) -> None:
    """Convert a LoRA for other programs, or merge it into its base model."""
    if not source.exists():
        raise BadInput(f"{source} does not exist.", "Name a run's folder, one of its checkpoints, or a LoRA file.")
    if not math.isfinite(strength):
        raise BadInput(f"--strength {strength} is not a number.", "Try a value near 1.")
    full = _full_weights(source)
    if full and (kind == Format.kohya or strength != 1):
        raise BadInput(f"{source} is a whole trained model, not a LoRA.", "Use --format merged, without --strength.")
    _check_out(out, overwrite, whole_model=bool(full) or kind == Format.merged)
    origin = _Origin(source, model, _base_keys(base or []))
    try:
        if full:
            _export_full(full, origin, out)
        else:
            _export_lora(source, origin, kind, out, strength)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise BadInput(f"{out} cannot be written: {error.strerror}.", "Choose another --out.") from None
    say(f"Wrote {out}")


@dataclass(frozen=True)
class _Origin:
    """The base model, which is looked for only if the export needs it."""

    source: Path
    name: str | None
    keys: dict[str, object]

    def open(self, trained_on: str | None = None, planning: bool = False) -> "Model":
        from trainer.models.opening import open_model

        if self.name:
            return open_model(self.name, Base().but(**self.keys), planning)
        here = self.source.resolve() if self.source.is_dir() else self.source.absolute().parent
        run = here.parent.parent if here.parent.name == "checkpoints" else here
        if not (run / "recipe.yaml").is_file():
            hint = f" It was trained on {trained_on}." if trained_on else ""
            raise BadInput(f"This export needs the base model of {self.source}.", f"Name it with --model.{hint}")
        recipe = read_recipe(run / "recipe.yaml")
        try:
            return open_model(recipe.model, recipe.base.but(**self.keys), planning)
        except BadInput as error:
            raise BadInput(error.cause, f"{error.remedy} If the run's base has moved, name it with --model.") from None


def _export_lora(source: Path, origin: _Origin, kind: Format, out: Path, strength: float) -> None:
    from trainer.formats.kohya import write_kohya
    from trainer.formats.lora_files import lora_file, lora_metadata, read_lora, write_diffusers
    from trainer.formats.metadata import BASE_MODEL, described_family
    from trainer.models.merging import save_merged
    from trainer.weights import open_safetensors

    file = lora_file(source)
    metadata = open_safetensors(file)[1]
    if kind == Format.merged:
        model = origin.open(metadata.get(BASE_MODEL))
        save_merged(model, read_lora(file, model.family), out, strength)
        return
    if out.exists() and out.samefile(file):
        raise BadInput(f"{out} is the file being exported.", "Choose another --out.")
    family = None if origin.name else described_family(file, metadata)
    if family is None:
        model = origin.open(planning=True)
        family = model.family
        metadata = lora_metadata(family, model.name, None, out.stem, family.native_resolution) | metadata
    adapter = read_lora(file, family)
    dora = any(update.magnitude is not None for layers in adapter.values() for update in layers.values())
    if dora and strength != 1:
        raise BadInput("A DoRA's file cannot hold a strength.", "Set it where the DoRA is loaded, or merge it.")
    for layers in adapter.values():
        layers.update({name: replace(update, up=strength * update.up) for name, update in layers.items()})
    if kind == Format.kohya:
        write_kohya(out, adapter, family, metadata, origin.open(metadata.get(BASE_MODEL)).weights if dora else None)
    else:
        write_diffusers(out, adapter, family, metadata)


def _export_full(weights: Path, origin: _Origin, out: Path) -> None:
    from trainer.models.merging import save_merged, save_trained
    from trainer.models.opening import open_model

    if weights.is_dir():
        save_merged(open_model(str(weights)), {}, out)
    else:
        save_trained(origin.open(), weights, out)


def _full_weights(source: Path) -> Path | None:
    """A `method: full` checkpoint's tensors, or a finished run's pipeline folder."""
    if source.is_file():
        return (
            source if source.name == _FULL_CHECKPOINT and source.absolute().parts[-3:-2] == ("checkpoints",) else None
        )
    if (source / "model" / "model_index.json").is_file():
        return source / "model"
    return source / _FULL_CHECKPOINT if (source / _FULL_CHECKPOINT).is_file() else None


def _check_out(out: Path, overwrite: bool, whole_model: bool) -> None:
    if out.is_dir() or (whole_model and out.exists()):
        raise BadInput(f"{out} already exists.", f"Give --out the name of a new {'folder' if whole_model else 'file'}.")
    if out.exists() and not overwrite:
        raise BadInput(f"{out} already exists.", "Choose another --out, or add --overwrite.")
    if whole_model and out.suffix == ".safetensors":
        raise BadInput(
            "A whole model is written as a diffusers folder, not as one file.", "Give --out a folder's name."
        )
    if not whole_model and out.suffix != ".safetensors":
        raise BadInput(f"Other programs would not load a file named {out.name}.", "End --out with .safetensors.")


def _base_keys(pairs: list[str]) -> dict[str, object]:
    keys = {key.removeprefix("base."): value or None for key, _, value in (pair.partition("=") for pair in pairs)}
    try:
        if all("=" in pair for pair in pairs):
            return Base.model_validate(keys).model_dump(exclude_unset=True)
        problem = "it takes KEY=VALUE"
    except ValidationError as error:
        problem = "; ".join(f"{item['loc'][0]}: {item['msg']}" for item in error.errors())
    raise BadInput(f"--base is not understood ({problem}).", f"Its keys are {', '.join(Base.model_fields)}.")
