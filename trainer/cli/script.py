"""`fitbooth script`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from trainer.errors import BadInput
from trainer.files import write_text
from trainer.terminal import say


def script(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME.py", help="Such as train_dreambooth_lora_flux.py.")],
    to_recipe: Annotated[Path | None, typer.Option(metavar="FILE", help="Only write the recipe.")] = None,
) -> None:
    """Run a diffusers DreamBooth command line: the script's name, then its own flags."""
    from trainer.recipe.writer import recipe_text
    from trainer.scripts import translate

    translation = translate(name, context.args, int(os.environ.get("WORLD_SIZE", "1")))
    if os.environ.get("RANK", "0") == "0":
        for note in translation.notes:
            say(f"Note: {note}")
        if to_recipe:
            _write_new(to_recipe.expanduser(), recipe_text(translation.recipe, complete=False))
    if to_recipe is None:
        from trainer.cli.train import start

        if translation.hub_token:
            os.environ["HF_TOKEN"] = translation.hub_token
        start(translation.recipe)


def _write_new(path: Path, text: str) -> None:
    try:
        if path.exists() and path.read_bytes() != text.encode():
            raise BadInput(f"{path} already exists.", "Remove it, or give --to-recipe another name.")
        write_text(path, text)
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}.", "Give --to-recipe another name.") from None
    say(f"Wrote {path}. `fitbooth train` runs it.")
