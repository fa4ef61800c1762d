"""The command table, and the one place where failures become exit statuses."""

import errno
import sys
import traceback

import typer

from trainer.allocator import configure_allocator
from trainer.cli.bench import bench
from trainer.cli.check import check
from trainer.cli.demo import demo
from trainer.cli.export import export
from trainer.cli.init import init
from trainer.cli.preflight import preflight
from trainer.cli.sample import sample
from trainer.cli.script import script
from trainer.cli.train import train
from trainer.errors import Failure
from trainer.terminal import console, say

app = typer.Typer(
    help="Train Flux and Stable Diffusion on your own pictures, planned to fit your GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (train, preflight, init, sample, export, bench, check, demo):
    app.command()(command)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(script)


def main() -> None:
    configure_allocator()
    try:
        app(prog_name="fitbooth")
    except Exception as error:
        console.quiet = False
        sys.exit(_explain(error))


def _explain(error: Exception) -> int:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        error = Failure("The disk is full.", "Free some space and run the same command. The last checkpoint is intact.")
    if not isinstance(error, Failure):
        say("".join(traceback.format_exception(error)))
        return 1
    say(f"Error: {error.cause}", "bold red")
    if error.remedy:
        say(error.remedy)
    return error.status
