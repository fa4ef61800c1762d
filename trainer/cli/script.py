"""`fitbooth script`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from trainer.cli.options import write_new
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
            write_new(to_recipe.expanduser(), recipe_text(translation.recipe, complete=False))
    if to_recipe is None:
        from trainer.cli.train import start

        if translation.hub_token:
            os.environ["HF_TOKEN"] = translation.hub_token
        start(translation.recipe)
