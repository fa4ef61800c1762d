"""`fitbooth ui`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from trainer.errors import BadInput


def ui(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FOLDER]...", help="All that the page may read and write. Default: the current one."),
    ] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: the first free one from 7870.")] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Beyond loopback, it needs a token.")
    ] = "127.0.0.1",
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the page's address.")] = False,
) -> None:
    """Open a local page that goes from a folder of photos to a LoRA."""
    if missing := [name for name in ("fastapi", "uvicorn") if not find_spec(name)]:
        raise BadInput(
            f"The page needs {' and '.join(missing)}, from the extra fitbooth[ui].",
            'In your clone of fitbooth, run: pip install ".[ui]"',
        )
    from trainer.ui.server import serve

    serve(folders or [Path()], host, port, opens_browser=not no_browser)
