"""`fitbooth bench`."""

import json
from dataclasses import replace
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

from trainer.cli.options import AsJson, Overrides, importing
from trainer.errors import BadInput
from trainer.terminal import results, say


def bench(
    overrides: Overrides = None,
    case: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only these cases.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps for each side.")] = 7,
    counts: Annotated[bool, typer.Option("--counts", help="Only count the full-size cases' work, by tracing.")] = False,
    tiny: Annotated[bool, typer.Option("--tiny", help="Tiny models, to see that it runs.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time the trainer beside a stock diffusers loop. KEY=VALUE sets our `memory` keys, as in memory.compile=true."""
    pairs = [override.removeprefix("memory.").partition("=") for override in overrides or ()]
    memory = {
        key: {"true": True, "false": False}.get(value, int(value) if value.isdigit() else value)
        for key, _, value in pairs
    }
    with importing():
        from trainer.bench.race import count_only, race
        from trainer.bench.suite import entries
        from trainer.preflight.target import described_target, present_target
        from trainer.recipe.schema import Memory
        from trainer.run.device import take
        from trainer.run.launch import own_device

    device = own_device()
    target = described_target(Memory(card="H100", ram=128)) if counts else present_target(Memory(), device.index)
    suite = entries("tiny" if tiny else "mid" if target.card.is_cpu else None)
    names = [each.name for each, _ in suite]
    if unknown := set(case or ()) - set(names):
        raise BadInput(f"There is no case {', '.join(sorted(unknown))} here.", f"The cases are {', '.join(names)}.")
    take(device)
    rows = []
    for each, share in (entry for entry in suite if entry[0].name in (case or names)):
        say(f"Running {each.name}.")
        each = replace(each, sections={**each.sections, "memory": memory})
        rows.append(count_only(each, target) if counts else race(each, target, device, steps, share))
    print(json.dumps(rows, indent=2)) if as_json else _show(rows)


def _show(rows: list[dict[str, Any]]) -> None:
    columns = {
        "setting": lambda side, row: side["setting"],
        "seconds a step": lambda side, row: f"{side['seconds']:.3f}" if "seconds" in side else None,
        "peak GiB": lambda side, row: f"{side.get('peak_bytes', side['tensor_bytes']) / 2**30:.2f}",
        "FLOPs / least": lambda side, row: f"{side['flops'] / row['least_flops']:.2f}",
        "share of matmul rate": lambda side, row: f"{side['matmul_share']:.0%}" if "seconds" in side else None,
        "GB moved": lambda side, row: f"{side['bytes_moved'] / 1e9:,.1f}",
        "operator calls": lambda side, row: f"{side['operators']:,}",
        "synchronisations": lambda side, row: f"{side['synchronisations']:,}",
    }
    for row in rows:
        ratio = f": {row['ratio']:.2f}x" if "ratio" in row else ""
        table = Table(f"{row['case']} on {row['device']}{ratio}", "fitbooth", "stock", box=box.SIMPLE_HEAD)
        for title, cell in columns.items():
            if cell(row["ours"], row) is not None:
                table.add_row(title, cell(row["ours"], row), cell(row["stock"], row))
        results.print(table)
