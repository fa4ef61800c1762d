"""`fitbooth import`."""

from pathlib import Path
from typing import Annotated

import typer

from trainer.cli.options import write_new
from trainer.events import say

SkipRefused = Annotated[
    bool, typer.Option("--skip-refused", help="Go on without the settings that cannot be carried over.")
]


def import_config(
    configs: Annotated[
        list[Path],
        typer.Argument(
            metavar="CONFIG...",
            help="The config file, then any that go with it: kohya's dataset TOML, OneTrainer's concepts and samples.",
        ),
    ],
    out: Annotated[Path | None, typer.Option(metavar="RECIPE", help="Default: print the recipe.")] = None,
    skip_refused: SkipRefused = False,
) -> None:
    """Turn a config file of kohya's, ai-toolkit's or OneTrainer's into a recipe."""
    from trainer.importers import import_files

    translation = import_files([config.expanduser() for config in configs], skip_refused)
    if out is None:
        typer.echo(translation.text().encode(), nl=False)  # A recipe is UTF-8, whatever the terminal takes.
        return
    for note in translation.notes:
        say(note)
    write_new(out.expanduser(), translation.text())
