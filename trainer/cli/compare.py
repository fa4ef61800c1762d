"""`fitbooth compare`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from trainer.cli import drawing
from trainer.cli.options import base_keys, check_sizes, importing
from trainer.errors import BadInput
from trainer.sampling.request import SampleRequest
from trainer.store.folder import is_run


def compare(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A LoRA run's folder. It need not have finished.")],
    prompt: drawing.PromptTexts = None,
    prompts: drawing.PromptFile = None,
    checkpoint: Annotated[
        list[int] | None, typer.Option(metavar="STEP", help="A row. May be repeated. Default: up to 8 of them.")
    ] = None,
    strength: Annotated[
        list[float] | None, typer.Option(metavar="S", help="A column. May be repeated. Default: 0.6, 0.8 and 1.")
    ] = None,
    out: drawing.Out = Path("pictures"),
    reference: drawing.References = None,
    size: drawing.Size = None,
    steps: drawing.Steps = None,
    guidance: drawing.Guidance = None,
    sampler: drawing.Sampler = None,
    negative_prompt: drawing.NegativePrompt = None,
    seed: drawing.Seed = None,
    count: drawing.Count = 1,
    vram: drawing.Vram = None,
    ram: drawing.Ram = None,
    precision: drawing.Precision = "auto",
    model: drawing.BaseModel = None,
    base: drawing.BaseKeys = None,
) -> None:
    """Draw a run's checkpoints at several strengths, from the same seeds, as one labelled grid."""
    check_sizes(*(vram or ()), ram)
    if not is_run(run.expanduser()):
        raise BadInput(f"{run} is not a run's folder.", "Name the output_dir of a LoRA run.")
    if not all(map(math.isfinite, strength or ())):
        raise BadInput("A --strength is not a number.", "Try a value near 1.")
    if out.suffix.lower() in (".png", ".jpg", ".jpeg", ".webp") and not out.is_dir():
        raise BadInput(
            f"--out names a folder, for the grid and its pictures, and {out} is a file's name.", "Try --out grids."
        )
    request = SampleRequest(
        str(run),
        out,
        drawing.listed_prompts(prompt, prompts),
        samples=drawing.sample_keys(size, steps, guidance, sampler, negative_prompt, seed, reference),
        count=count,
        memory={"ram": ram or "auto", "precision": precision},
        vram=vram or (),
        model=model,
        base_keys=base_keys(base or []),
    )
    with importing():
        from trainer.sampling.comparison import Comparison

    Comparison(request, checkpoint or (), strength or ()).run()
