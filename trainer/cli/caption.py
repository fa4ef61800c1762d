"""`fitbooth caption`."""

from pathlib import Path
from typing import Annotated

import typer

from trainer.captioning.instructions import SUBJECT
from trainer.captioning.request import CaptionRequest
from trainer.cli.options import check_sizes, importing
from trainer.recovery import StopSignal


def caption(
    photos: Annotated[Path, typer.Argument(help="A folder of pictures.")],
    model: Annotated[
        str | None, typer.Option(metavar="ID", help="A vision-language model's hub id or folder. See docs/captions.md.")
    ] = None,
    trigger: Annotated[
        str | None, typer.Option(metavar="WORDS", help='Goes into every caption, such as "sks dog".')
    ] = None,
    instruction: Annotated[
        str, typer.Option(metavar="TEXT", help="subject, style, tags, or a sentence of your own.")
    ] = SUBJECT,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Caption every picture anew. The old captions are kept in a folder.")
    ] = False,
    vram: Annotated[float | None, typer.Option(metavar="GB", help="Use no more than a card of this size has.")] = None,
) -> None:
    """Write NAME.txt for each picture that has no caption. Run it again to go on."""
    check_sizes(vram)
    request = CaptionRequest(photos.expanduser(), model, trigger, instruction, overwrite, vram)
    with StopSignal(immediate=True).listening():
        from trainer.captioning.folder import CaptionFolder

        folder = CaptionFolder(request)
        if folder.wanted:
            with importing():
                from trainer.captioning.job import CaptionJob

            CaptionJob(request, folder).run()
        folder.finish()
