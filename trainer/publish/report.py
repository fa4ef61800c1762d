"""The report: one file that needs no network, no script and none of its neighbours."""

import statistics
from dataclasses import dataclass
from typing import Any

from trainer import run_files
from trainer.publish.charts import chart
from trainer.publish.samples import arrange, thumbnail
from trainer.publish.templates import render
from trainer.publish.training_pictures import Previews
from trainer.recipe.writer import recipe_text
from trainer.store.folder import RunFolder
from trainer.store.metrics import read_metrics

_RECENT_STEPS = 100
_MOST_CHECKPOINTS = 200


@dataclass(frozen=True)
class _CheckpointRow:
    step: int
    epoch: int | None
    validation_loss: float | None
    file: str | None
    is_kept: bool
    """Whether training can still go on from it."""


def report_text(folder: RunFolder, previews: Previews | None = None) -> str:
    return render(
        "report.html.j2",
        **report_values(folder),
        link=lambda sample: sample.name,
        thumbnail=lambda sample: thumbnail(folder.path / sample.name),
        previews=previews,
        recipe=recipe_text(folder.record.launched_recipe()),
    )


def report_values(folder: RunFolder) -> dict[str, Any]:
    """What the sections show of a run that has a summary. The local page shows the same ones."""
    record, metrics = folder.record, read_metrics(folder.path)
    summary = record.summary
    assert summary
    best = summary.get("best_step")
    step = max([summary["step"], *(step for step, _ in metrics.seconds[-1:])])
    recent_losses = [loss for _, loss in metrics.loss[-_RECENT_STEPS:]]
    recent_seconds = [seconds for _, seconds in metrics.seconds[-_RECENT_STEPS:]]
    phases = summary.get("phases", {})
    peaks = [max(phase["predicted_bytes"], phase["measured_bytes"] or 0) for phase in phases.values()]
    return {
        "name": folder.path.resolve().name,
        "run": summary,
        "step": step,
        "best_step": best,
        "best_loss": dict(metrics.validation_loss).get(best) if best is not None else None,
        "recent_loss": statistics.fmean(recent_losses) if recent_losses else None,
        "recent_count": len(recent_losses),
        "step_seconds": statistics.median(recent_seconds) if recent_seconds else None,
        "total_seconds": sum(seconds for _, seconds in metrics.seconds),
        "loss": chart(metrics.loss, step, best, smooth=True),
        "validation": chart(metrics.validation_loss, step, best),
        "rate": chart(metrics.lr, step),
        "gradient": chart(metrics.grad_norm, step, smooth=True),
        "grid": arrange([sample for sample in record.samples if (folder.path / sample.name).is_file()], best),
        "checkpoints": _checkpoints(folder, dict(metrics.validation_loss), best),
        "final_lora": _final_lora(folder),
        "triggers": record.triggers,
        "amendments": record.amendments,
        "phases": phases,
        "largest_peak": max([1, *peaks]),
    }


def _checkpoints(folder: RunFolder, losses: dict[int, float], best: int | None) -> list[_CheckpointRow]:
    """Newest first. A pruned one is listed while its file for image tools is there."""
    kept, epochs = set(folder.checkpoints.steps()), {saved.step: saved.epoch for saved in folder.record.loras}
    steps, rows = sorted(kept | epochs.keys(), reverse=True), []
    for step in steps[:_MOST_CHECKPOINTS] + [step for step in steps[_MOST_CHECKPOINTS:] if step == best]:
        file, place = None, folder.checkpoints.path(step)
        if saved := folder.lora_at(step):
            file = saved.name
        for name in (run_files.DIFFUSERS_FILE, run_files.CHECKPOINT_WEIGHTS):
            if file is None and (place / name).is_file():
                file = (place / name).relative_to(folder.path).as_posix()
        if file or step in kept:
            rows.append(_CheckpointRow(step, epochs.get(step), losses.get(step), file, step in kept))
    return rows


def _final_lora(folder: RunFolder) -> str | None:
    saved = folder.record.final_lora
    return saved.name if saved and (folder.path / saved.name).is_file() else None
