"""`fitbooth script`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from trainer.cli.import_config import SkipRefused
from trainer.cli.options import write_new
from trainer.events import say


def script(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME.py", help="Such as train_dreambooth_lora.py.")],
    to_recipe: Annotated[Path | None, typer.Option(metavar="FILE", help="Only write the recipe.")] = None,
    skip_refused: SkipRefused = False,
    amend: Annotated[bool, typer.Option("--amend", help="Go on from the last checkpoint, with changes.")] = False,
) -> None:
    """Run a command line of diffusers' or kohya's: the script's name, then its own flags."""
    from trainer.importers import translate
    from trainer.recipe.writer import recipe_text

    translation = translate(name, context.args, int(os.environ.get("WORLD_SIZE", "1")), skip_refused)
    if os.environ.get("RANK", "0") == "0":
        for note in translation.notes:
            say(f"Note: {note}")
        if to_recipe:
            write_new(to_recipe.expanduser(), recipe_text(translation.recipe, complete=False))
    if to_recipe is None:
        from trainer.cli.train import start

        if translation.hub_token:
            os.environ["HF_TOKEN"] = translation.hub_token
        start(translation.recipe, amend=amend)
