"""`fitbooth check`."""

from pathlib import Path
from typing import Annotated

import typer

from trainer.cli.options import importing
from trainer.errors import BadInput, Failure
from trainer.terminal import say


def check(
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where the JSON report goes.")] = Path("gpu-checks.json"),
    case: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only the checks whose names start so.")
    ] = None,
    minutes: Annotated[float, typer.Option(min=0, help="Start no check, and finish none, after this long.")] = 7.5,
    tiny: Annotated[bool, typer.Option("--tiny", help="Tiny models, as is always the case on a CPU.")] = False,
) -> None:
    """Run full-size plans and benchmarks on this GPU with random weights, and compare them with the predictions."""
    with importing():
        import torch

        from trainer.bench.checks import checks
        from trainer.bench.checkup import run_checks
        from trainer.preflight.target import present_target
        from trainer.recipe.schema import Memory
        from trainer.run.launch import own_device

    device = own_device()
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    known = checks(tiny or not gpus, gpus)
    chosen = [each for each in known if each.name.startswith(tuple(case or [""]))]
    if not chosen:
        raise BadInput("No check has such a name.", f"They are {', '.join(each.name for each in known)}.")
    results = run_checks(chosen, present_target(Memory(), device.index), device, out, 60 * minutes)["checks"]
    say(f"Wrote {out}.")
    if unfinished := [name for name, facts in results.items() if facts["passed"] is None]:
        say(f"There was no time for: {' '.join(f'--case {name}' for name in unfinished)}")
    if failed := [name for name, facts in results.items() if facts["passed"] is False]:
        raise Failure(f"These checks failed: {', '.join(failed)}.", f"{out} has the details.")
