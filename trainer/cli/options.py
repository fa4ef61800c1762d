"""Arguments that several commands share, and what they do before importing torch."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or a shipped recipe's name.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=800.")]
Images = Annotated[Path | None, typer.Option(metavar="DIR", help="Train on this folder, not on the recipe's sources.")]
Prompt = Annotated[str | None, typer.Option(metavar="TEXT", help="The caption for pictures that have none.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


@contextmanager
def importing() -> Iterator[None]:
    """The libraries make millions of objects that never die. Not scanning them, now or later, saves seconds."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
