"""`fitbooth demo`."""

from pathlib import Path
from typing import Annotated

import typer

from trainer.cli.options import importing
from trainer.demo.folder import claimed
from trainer.events import say


def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="A new or empty folder.")] = Path("fitbooth-demo"),
) -> None:
    """Make a toy model and teach it a new subject: offline, in a few minutes, with no GPU needed."""
    with claimed(folder):
        with importing():
            from trainer.cli import plan_tables  # noqa: F401  (it shows the run's plan)
            from trainer.demo.job import run_demo

        say(f"Open {run_demo(folder)} to see what it learned.", "success")
