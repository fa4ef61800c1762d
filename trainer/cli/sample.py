"""`fitbooth sample`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from trainer.cli.options import AsJson, check_sizes, importing
from trainer.errors import BadInput
from trainer.files import read_text
from trainer.recipe.reader import build_recipe
from trainer.terminal import results

_LARGEST_PROMPT_FILE = 1_000_000


def sample(
    model: Annotated[str, typer.Argument(help="A hub id, a diffusers folder or a .safetensors file.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the pictures go.")] = Path("pictures"),
    prompt: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="What to draw. May be repeated.")] = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A text file with a prompt on each line.")
    ] = None,
    lora: Annotated[list[str] | None, typer.Option(metavar="PATH[:STRENGTH]", help="May be repeated.")] = None,
    size: Annotated[str | None, typer.Option(metavar="WxH", help="Default: the model's own.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, max=999, help="Default: the family's.")] = None,
    guidance: Annotated[float | None, typer.Option(min=0, help="Default: the family's.")] = None,
    negative_prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="SD and SDXL only.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**62, help="The first picture's seed.")] = 0,
    count: Annotated[int, typer.Option(min=1, max=10_000, help="Pictures per prompt, on consecutive seeds.")] = 1,
    vram: Annotated[list[float] | None, typer.Option(metavar="GB", help="Once for each card to use.")] = None,
    ram: Annotated[float | None, typer.Option(metavar="GB", help="The host's RAM.")] = None,
    card: Annotated[str | None, typer.Option(metavar="NAME", help="With --dry-run: the kind of card.")] = None,
    precision: Annotated[str, typer.Option(metavar="TYPE", help="auto, bf16, fp16 or fp32.")] = "auto",
    base: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A key of a recipe's `base`.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan. Needs no weights.")] = False,
    as_json: AsJson = False,
) -> None:
    """Make pictures within a memory budget. Run it again to make only the missing ones."""
    check_sizes(*(vram or ()), ram)
    if (card or as_json) and not dry_run:
        raise BadInput("--card and --json go with --dry-run.", "A real run uses the cards that it finds.")
    lines = read_text(prompts, _LARGEST_PROMPT_FILE).splitlines() if prompts else []
    texts = [*(prompt or ()), *filter(None, map(str.strip, lines))]
    if not texts:
        raise BadInput("There is no prompt.", "Give --prompt TEXT or --prompts FILE.")
    samples = {"prompts": texts, "steps": steps, "guidance": guidance, "negative_prompt": negative_prompt, "seed": seed}
    recipe = build_recipe(
        {
            "model": model,
            "output_dir": str(out),
            "base": {
                key.removeprefix("base."): value for key, _, value in (pair.partition("=") for pair in base or ())
            },
            "data": {"sources": [{"images": "unused"}]},
            "samples": {**samples, "size": size and size.lower().replace("\u00d7", "x")},
            "memory": {"card": card or "auto", "ram": ram or "auto", "precision": precision},
        }
    )
    loras = [_with_strength(text) for text in lora or ()]
    with importing():
        from trainer.preflight.display import show_generation
        from trainer.run.sample_job import SampleJob

    job = SampleJob(recipe.but(samples=recipe.samples.but(count=count)), loras, vram or ())
    if not dry_run:
        return job.run()
    plan = job.dry_run()
    print(json.dumps(plan.as_json(), indent=2)) if as_json else show_generation(plan, results)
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
