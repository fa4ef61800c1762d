"""What runs have measured on a card."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

Bytes = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

SUPERSEDING_RUNS = 4
"""A figure stops counting once this many later runs have measured it. If it was true, they show it too."""


@dataclass(frozen=True)
class Observation:
    """Of one run. None is for what it had no way to measure."""

    context_bytes: Bytes | None = None
    link_gbps: Positive | None = None
    disk_gbps: Positive | None = None
    step_seconds: Positive | None = None
    predicted_step_seconds: Positive | None = None
    """Before any correction by earlier runs, as is `predicted_bytes`."""
    predicted_bytes: Bytes | None = None
    excess_bytes: Bytes = 0
    """How much more than that it needed."""

    def superseded_by(self, later: Sequence["Observation"]) -> "Observation":
        """Without what these have measured again. Runs under half its size say little of its excess."""
        lapsed: dict[str, Any] = {
            figure: None
            for figure in ("context_bytes", "link_gbps", "disk_gbps")
            if sum(getattr(each, figure) is not None for each in later) >= SUPERSEDING_RUNS
        }
        sizes = [each.predicted_bytes for each in later if each.predicted_bytes]
        if sum(2 * size >= (self.predicted_bytes or 0) for size in sizes) >= SUPERSEDING_RUNS:
            lapsed["excess_bytes"] = 0
        return replace(self, **lapsed)

    def without_memory(self) -> "Observation":
        return replace(self, context_bytes=None, predicted_bytes=None, excess_bytes=0)


@dataclass(frozen=True)
class Calibration:
    """The worst of the recent runs' figures."""

    observations: tuple[Observation, ...] = ()

    @property
    def context_bytes(self) -> int | None:
        return max((each.context_bytes for each in self.observations if each.context_bytes), default=None)

    @property
    def link_gbps(self) -> float | None:
        return min((each.link_gbps for each in self.observations if each.link_gbps), default=None)

    @property
    def disk_gbps(self) -> float | None:
        return min((each.disk_gbps for each in self.observations if each.disk_gbps), default=None)

    @property
    def time_factor(self) -> float | None:
        """Real over predicted step time. A median, since one run beside a busy program says little of the next."""
        ratios = [
            each.step_seconds / each.predicted_step_seconds
            for each in self.observations
            if each.step_seconds and each.predicted_step_seconds
        ]
        return statistics.median_high(ratios) if ratios else None

    @property
    def has_peaks(self) -> bool:
        return any(each.predicted_bytes for each in self.observations)

    def excess_bytes(self, predicted_bytes: int) -> int:
        """A phase under half the size of the run that showed an excess is charged it in proportion."""
        charges = [
            each.excess_bytes * min(1, 2 * predicted_bytes / each.predicted_bytes)
            for each in self.observations
            if each.predicted_bytes
        ]
        return math.ceil(max(charges, default=0))
