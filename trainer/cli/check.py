"""`fitbooth check`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainer.cli.options import check_sizes, importing
from trainer.errors import BadInput, Failure
from trainer.events import say
from trainer.recipe.schema import Memory
from trainer.store.sealed import check_sealed

if TYPE_CHECKING:
    from trainer.bench.checks.check import Check

_CARD, _RAM = "H100", 128


def check(
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where the JSON report goes.")] = Path("gpu-checks.json"),
    case: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only the checks whose names start so.")
    ] = None,
    minutes: Annotated[float, typer.Option(min=0, help="Start no check, and finish none, after this long.")] = 9,
    tiny: Annotated[bool, typer.Option("--tiny", help="Tiny models, as is always the case on a CPU.")] = False,
    traces: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Plan from what --prepare made.")] = None,
    prepare: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Run nothing. Make traces to take to a machine with a GPU.")
    ] = None,
    card: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"With --prepare: that machine's card. Default: {_CARD}.")
    ] = None,
    ram: Annotated[
        float | None, typer.Option(metavar="GB", help=f"With --prepare: that machine's RAM. Default: {_RAM}.")
    ] = None,
) -> None:
    """Train full-size models with random weights on this GPU, and hold the runs to their plans and promises."""
    check_sizes(ram)
    if prepare:
        _prepare(prepare, Memory(card=card or _CARD, ram=ram or _RAM), case, tiny)
    elif card or ram:
        raise BadInput("--card and --ram describe another machine, for --prepare.", "Leave them out to check this one.")
    else:
        _run(out, case, minutes, tiny, traces)


def _prepare(folder: Path, machine: Memory, names: list[str] | None, tiny: bool) -> None:
    with importing():
        from trainer.bench.checks.carrying import prepare_traces
        from trainer.bench.checks.suite import all_checks
        from trainer.preflight.planning.target import described_target

    target = described_target(machine)
    prepare_traces(_chosen(all_checks(tiny or target.card.backend.shares_host_memory, 1), names), target, folder)
    say(f"Copy {folder} to the machine with the card, and give it to `fitbooth check --traces` there.")


def _run(out: Path, names: list[str] | None, minutes: float, tiny: bool, traces: Path | None) -> None:
    check_sealed(out)
    with importing():
        from trainer.bench.checks.carrying import take_traces
        from trainer.bench.checks.check import FAILED, NOT_RUN
        from trainer.bench.checks.runner import run_checks
        from trainer.bench.checks.suite import all_checks
        from trainer.devices.launch import gpus, own_device
        from trainer.preflight.planning.target import present_target

    device, count = own_device(), len(gpus())
    checks = _chosen(all_checks(tiny or not count, count), names)
    if traces:
        take_traces(traces)
    results = run_checks(checks, present_target(Memory(), device), device, out, 60 * minutes)
    counts = Counter(facts["status"] for facts in results.values())
    say(f"{', '.join(f'{number} {status}' for status, number in counts.items())}. Wrote {out}.")
    if unfinished := [name for name, facts in results.items() if facts["status"] == NOT_RUN]:
        say(f"There was no time for: {' '.join(f'--case {name}' for name in unfinished)}")
    if failed := [name for name, facts in results.items() if facts["status"] == FAILED]:
        raise Failure(f"These checks failed: {', '.join(failed)}.", f"{out} has the details, and nothing personal.")


def _chosen(checks: list["Check"], prefixes: list[str] | None) -> list["Check"]:
    """A whole name picks that check alone."""
    names, wanted = [each.name for each in checks], set()
    for prefix in prefixes or [""]:
        matches = [prefix] if prefix in names else [name for name in names if name.startswith(prefix)]
        if not matches:
            raise BadInput(f"No check's name starts with {prefix!r}.", f"They are {', '.join(names)}.")
        wanted.update(matches)
    return [each for each in checks if each.name in wanted]
