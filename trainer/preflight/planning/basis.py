"""Which of the figures under a plan were measured on its card, and which are assumed."""

from dataclasses import dataclass

from trainer.devices.backend import MIB
from trainer.devices.cards import Card
from trainer.memory.settings import Settings
from trainer.preflight.planning.timing import disk_gbps


@dataclass(frozen=True)
class Figure:
    text: str
    value: float | None
    is_measured: bool


def basis(card: Card, settings: Settings) -> dict[str, Figure]:
    calibration, figures = card.calibration, {}
    if not card.backend.shares_host_memory:
        context, link = card.context_mib, card.link_gbps
        figures = {
            "context_bytes": Figure(f"a context of {context} MiB", context * MIB, bool(calibration.context_bytes)),
            "peaks": Figure("the allowances over the traced peaks", None, calibration.has_peaks),
            "link_gbps": Figure(f"{link:.3g} GB/s to the card", link, bool(calibration.link_gbps)),
            "time_factor": Figure("the card's speed", calibration.time_factor or 1.0, bool(calibration.time_factor)),
        }
    if settings.streamed_blocks and settings.stream_from == "disk":
        rate = disk_gbps(card)
        figures["disk_gbps"] = Figure(f"{rate:.3g} GB/s from the disk", rate, bool(calibration.disk_gbps))
    return figures


def basis_lines(card: Card, settings: Settings) -> list[str]:
    figures, lines = basis(card, settings).values(), []
    for title, is_measured in (("Measured on this machine", True), ("Assumed", False)):
        if texts := [figure.text for figure in figures if figure.is_measured == is_measured]:
            lines.append(f"{title}: {', '.join(texts)}.")
    return lines
