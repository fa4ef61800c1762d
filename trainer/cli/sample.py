"""`fitbooth sample`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from trainer.cli import drawing
from trainer.cli.options import AsJson, base_keys, check_sizes, importing
from trainer.cli.terminal import results
from trainer.errors import BadInput
from trainer.sampling.request import SampleRequest


def sample(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL_OR_RUN", help="A hub id, a diffusers folder, a .safetensors file, a run or a checkpoint."
        ),
    ],
    out: drawing.Out = Path("pictures"),
    prompt: drawing.PromptTexts = None,
    prompts: drawing.PromptFile = None,
    lora: Annotated[list[str] | None, typer.Option(metavar="PATH[:STRENGTH]", help="May be repeated.")] = None,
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
    card: Annotated[str | None, typer.Option(metavar="NAME", help="With --dry-run: the kind of card.")] = None,
    precision: drawing.Precision = "auto",
    model: drawing.BaseModel = None,
    base: drawing.BaseKeys = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan. Needs no weights.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make pictures within a memory budget. Run it again to make only the missing ones."""
    check_sizes(*(vram or ()), ram)
    if (card or as_json) and not dry_run:
        raise BadInput("--card and --json go with --dry-run.", "A real run uses the cards that it finds.")
    request = SampleRequest(
        source,
        out,
        drawing.listed_prompts(prompt, prompts),
        samples=drawing.sample_keys(size, steps, guidance, sampler, negative_prompt, seed, reference),
        count=count,
        memory={"card": card or "auto", "ram": ram or "auto", "precision": precision},
        vram=vram or (),
        loras=[_with_strength(text) for text in lora or ()],
        model=model,
        base_keys=base_keys(base or []),
    )
    with importing():
        from trainer.cli.plan_tables import show_generation
        from trainer.sampling.job import SampleJob

    job = SampleJob(request)
    if not dry_run:
        return job.run()
    plan = job.dry_run()
    if as_json:
        print(json.dumps(plan.as_json(), indent=2))
    else:
        show_generation(plan, results)
    if plan.excess:
        raise plan.refusal()


def _with_strength(text: str) -> tuple[Path, float]:
    """A path may itself hold a colon, as on Windows."""
    path, _, strength = text.rpartition(":")
    if Path(text).expanduser().exists() or not (path and Path(path).expanduser().exists()):
        return Path(text).expanduser(), 1.0
    try:
        if math.isfinite(value := float(strength)):
            return Path(path).expanduser(), value
    except ValueError:
        pass
    raise BadInput(f"The strength {strength!r} of {path} is not a number.", "Write it as in dog.safetensors:0.8.")
