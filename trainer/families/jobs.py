"""Full-size jobs by which a family is timed and checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Job:
    name: str
    architecture: str
    vram: float | None = None
    """The size of the card that it is for, in GB. None takes all that is free."""
    sections: Mapping[str, Any] = field(default_factory=dict)
    """Of a recipe."""
    ram: float | None = None


@dataclass(frozen=True)
class Jobs:
    """Each list begins with the most valuable."""

    benchmarks: tuple[Job, ...] = ()
    checks: tuple[Job, ...] = ()
    streamed: Job | None = None
    """One whose plan streams most of its blocks, to time what that costs."""
    published: tuple[tuple[Job, str], ...] = ()
    """Our nearest to a job whose memory somebody has published, and their figure."""
    mid_size_benchmark: Job | None = None
    """For a machine with no GPU, at the family's `mid` size."""
