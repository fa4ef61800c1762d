"""`fitbooth bench`."""

import json
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

from trainer.cli.options import AsJson, Overrides, importing
from trainer.cli.terminal import results
from trainer.errors import BadInput
from trainer.events import say


def bench(
    overrides: Overrides = None,
    case: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only these cases.")] = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps for each side.")] = 7,
    counts: Annotated[bool, typer.Option("--counts", help="Only count the full-size cases' work, by tracing.")] = False,
    tiny: Annotated[bool, typer.Option("--tiny", help="Tiny models, to see that it runs.")] = False,
    no_compile: Annotated[bool, typer.Option("--no-compile", help="Compile no side, which saves minutes.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time the trainer beside a stock diffusers loop. KEY=VALUE sets our `memory` keys, as in memory.compile=false."""
    pairs = [override.removeprefix("memory.").partition("=") for override in overrides or ()]
    memory = {
        key: {"true": True, "false": False}.get(value, int(value) if value.isdigit() else value)
        for key, _, value in pairs
    }
    with importing():
        from trainer.bench.race import count_only, race
        from trainer.bench.suite import entries
        from trainer.devices.launch import own_device
        from trainer.preflight.planning.eight_bits import can_multiply
        from trainer.preflight.planning.target import described_target, present_target
        from trainer.recipe.schema import Memory

    device = own_device()
    target = described_target(Memory(card="H100", ram=128)) if counts else present_target(Memory(), device)
    suite = entries("tiny" if tiny else "mid" if target.card.backend.shares_host_memory else None)
    names = [each.name for each, _ in suite]
    if unknown := set(case or ()) - set(names):
        raise BadInput(f"There is no case {', '.join(sorted(unknown))} here.", f"The cases are {', '.join(names)}.")
    device.activate()
    rows = []
    for each, share in (entry for entry in suite if entry[0].name in (case or names)):
        if not case and not can_multiply(target.card, each.matmul):
            say(f"Leaving out {each.name}: this card has no {each.matmul} matrix units.")
            continue
        say(f"Running {each.name}.")
        each = each.but(memory=memory)
        rows.append(
            count_only(each, target) if counts else race(each, target, device, steps, share, compiling=not no_compile)
        )
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        _show(rows)


def _show(rows: list[dict[str, Any]]) -> None:
    titles = {"ours": "fitbooth", "exact": "fitbooth, exact", "stock": "stock", "compiled": "stock, compiled"}
    for row in rows:
        heading = f"{row['case']} on {row['device']}"
        if "ratio" in row:
            heading += f": {row['ratio']:.2f}x stock"
        if row.get("ratio_to_compiled"):
            heading += f", {row['ratio_to_compiled']:.2f}x compiled"
        if row.get("ratio_to_exact"):
            heading += f", {row['ratio_to_exact']:.2f}x exact"
        columns = {title: _cells(row[side], row["least_flops"]) for side, title in titles.items() if side in row}
        table = Table(heading, *columns, box=box.SIMPLE_HEAD)
        for name in columns["fitbooth"]:
            table.add_row(name, *(cells.get(name, "") for cells in columns.values()))
        results.print(table)


def _cells(side: dict[str, Any], least_flops: float) -> dict[str, str]:
    """Counts come from traces of uncompiled code, so the compiled stock loop has none."""
    peak = side.get("peak_bytes") or side["tensor_bytes"]
    cells = {"setting": side["setting"], "peak GiB": f"{peak / 2**30:.2f}"}
    if "seconds" in side:
        cells["seconds a step"] = f"{side['seconds']:.3f}"
    if "matmul_share" in side:
        cells["share of matmul rate"] = f"{side['matmul_share']:.0%}"
    if "flops" in side:
        cells["FLOPs / least"] = f"{side['flops'] / least_flops:.2f}"
        cells["GB moved, uncompiled"] = f"{side['bytes_moved'] / 1e9:,.1f}"
        cells["operator calls, uncompiled"] = f"{side['operators']:,}"
        cells["synchronisations"] = f"{side['synchronisations']:,}"
    return cells
