"""`fitbooth train`."""

from typing import Annotated

import typer

from trainer.cli.options import Images, Overrides, Prompt, RecipeName, importing
from trainer.recipe.reader import read_recipe
from trainer.recipe.schema import Recipe


def train(
    recipe: RecipeName,
    overrides: Overrides = None,
    images: Images = None,
    prompt: Prompt = None,
    smoke: Annotated[bool, typer.Option("--smoke", help="Try the recipe for a few steps on a tiny model.")] = False,
    amend: Annotated[
        bool, typer.Option("--amend", help="Go on from the last checkpoint with a changed rate, batch size or data.")
    ] = False,
) -> None:
    """Plan a run, then train. Run it again to resume."""
    start(read_recipe(recipe, overrides or (), images, prompt), smoke, amend)


def start(recipe: Recipe, smoke: bool = False, amend: bool = False) -> None:
    with importing():
        from trainer.cli import plan_tables  # noqa: F401  (it shows the run's plans)
        from trainer.run import training
        from trainer.run.smoke import smoke_test

    if smoke:
        smoke_test(recipe)
    else:
        training.train(recipe, amend=amend)
