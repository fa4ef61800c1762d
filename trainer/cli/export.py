"""`fitbooth export`. It imports torch only once the arguments are known to be good."""

from pathlib import Path
from typing import Annotated

import typer

from trainer.cli.options import base_keys, importing
from trainer.events import say
from trainer.export.request import ExportRequest, Format


def export(
    source: Annotated[
        Path, typer.Argument(metavar="RUN_OR_FILE", help="A run's folder, one of its checkpoints, or a LoRA file.")
    ],
    kind: Annotated[Format, typer.Option("--format", help="kohya: ComfyUI, A1111, Forge. merged: a whole model.")],
    out: Annotated[Path, typer.Option(help="A .safetensors file. A whole model may also go into a new folder.")],
    model: Annotated[str | None, typer.Option(help="The base model. Default: the run's.")] = None,
    base: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="A key of the recipe's `base`, such as vae=FILE.")
    ] = None,
    strength: Annotated[float, typer.Option(help="Scales the LoRA's effect.")] = 1.0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out if it is a LoRA's file.")] = False,
) -> None:
    """Convert a LoRA for other programs, or merge it into its base model."""
    request = ExportRequest(source, kind, out, model, base_keys(base or []), strength, overwrite)
    with importing():
        from trainer.export.job import run_export

    run_export(request)
    say(f"Wrote {out}")
