"""The options that `sample` and `compare` share."""

from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from trainer.errors import BadInput
from trainer.recipe import schema
from trainer.recipe.prompts import Prompt, sampler_named
from trainer.sampling.prompt_files import read_prompts

_SAMPLERS = ", ".join(get_args(schema.Sampler))

Out = Annotated[Path, typer.Option(metavar="DIR", help="Where the pictures go.")]
PromptTexts = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="What to draw. May be repeated.")]
PromptFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A prompt on each line, with kohya's options such as --w 768.")
]
References = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A picture for an edit model to edit. May be repeated.")
]
Size = Annotated[str | None, typer.Option(metavar="WxH", help="Default: the run's, or the model's own.")]
Steps = Annotated[int | None, typer.Option(min=1, max=999, help="Denoising steps. Default: the run's or the family's.")]
Guidance = Annotated[float | None, typer.Option(min=0, help="Default: the run's or the family's.")]
Sampler = Annotated[str | None, typer.Option(metavar="NAME", help=f"{_SAMPLERS}. Default: the run's or the model's.")]
NegativePrompt = Annotated[str | None, typer.Option(metavar="TEXT", help="For models that take one.")]
Seed = Annotated[int | None, typer.Option(min=0, max=2**62, help="The first picture's. Default: the run's, or 0.")]
Count = Annotated[int, typer.Option(min=1, max=10_000, help="Pictures per prompt, on consecutive seeds.")]
Vram = Annotated[list[float] | None, typer.Option(metavar="GB", help="Once for each card to use.")]
Ram = Annotated[float | None, typer.Option(metavar="GB", help="The host's RAM.")]
Precision = Annotated[str, typer.Option(metavar="TYPE", help="auto, bf16, fp16 or fp32.")]
BaseModel = Annotated[str | None, typer.Option(help="With a run: its base model, if that has moved.")]
BaseKeys = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="A key of a recipe's `base`.")]


def listed_prompts(texts: list[str] | None, file: Path | None) -> list[Prompt]:
    listed = [Prompt(text) for text in texts or ()]
    if file:
        listed += read_prompts(file)
        if not listed:
            raise BadInput(f"{file} holds no prompt.", "Write one on each line. Lines that start with # are skipped.")
    return listed


def sample_keys(
    size: str | None,
    steps: int | None,
    guidance: float | None,
    sampler: str | None,
    negative_prompt: str | None,
    seed: int | None,
    references: list[Path] | None,
) -> dict[str, Any]:
    """As keys of a recipe's `samples`."""
    if sampler and sampler_named(sampler) not in get_args(schema.Sampler):
        raise BadInput(f"There is no sampler {sampler!r}.", f"Use one of {_SAMPLERS}.")
    return {
        "size": size and size.lower().replace("\u00d7", "x"),
        "steps": steps,
        "guidance": guidance,
        "sampler": sampler_named(sampler) if sampler else None,
        "negative_prompt": negative_prompt,
        "seed": seed,
        "references": references or None,
    }
