"""report.html: one file that needs no network, no script and none of its neighbours."""

import statistics
from pathlib import Path

from trainer.files import appearing_whole, read_text
from trainer.publish.charts import chart
from trainer.publish.record import numbered_folders, read_metrics, read_summary
from trainer.publish.samples import arrange
from trainer.publish.templates import render

_LARGEST_RECIPE = 10_000_000
_RECENT_STEPS = 100


def write_report(folder: Path) -> Path:
    summary, metrics = read_summary(folder), read_metrics(folder)
    best = summary.get("best_step")
    step = max([summary["step"], *(step for step, _ in metrics.seconds[-1:])])
    recent_losses = [loss for _, loss in metrics.loss[-_RECENT_STEPS:]]
    recent_seconds = [seconds for _, seconds in metrics.seconds[-_RECENT_STEPS:]]
    phases = summary.get("phases", {})
    peaks = [phase.get(key) or 0 for phase in phases.values() for key in ("predicted_bytes", "measured_bytes")]
    page = render(
        "report.html.j2",
        name=folder.resolve().name,
        run=summary,
        step=step,
        best_step=best,
        best_loss=dict(metrics.validation_loss).get(best) if best is not None else None,
        recent_loss=statistics.fmean(recent_losses) if recent_losses else None,
        recent_count=len(recent_losses),
        step_seconds=statistics.median(recent_seconds) if recent_seconds else None,
        total_seconds=sum(seconds for _, seconds in metrics.seconds),
        loss=chart(metrics.loss, step, best, smooth=True),
        validation=chart(metrics.validation_loss, step, best),
        rate=chart(metrics.lr, step),
        gradient=chart(metrics.grad_norm, step, smooth=True),
        grid=arrange(numbered_folders(folder / "samples"), best),
        checkpoints=list(numbered_folders(folder / "checkpoints")),
        phases=phases,
        largest_peak=max([1, *peaks]),
        recipe=read_text(folder / "recipe.yaml", _LARGEST_RECIPE),
    )
    path = folder / "report.html"
    with appearing_whole(path, durable=False) as partial:
        partial.write_text(page, encoding="utf-8", newline="\n")
    return path
