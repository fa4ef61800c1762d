"""The schema of the summary, which users' programs read. Keys may be added, and none may change its meaning."""

from typing import Any, Literal, TypedDict

SUMMARY_FORMAT = 1

Status = Literal["running", "stopped", "finished"]
"""A run that was killed still says `running`."""


class PhaseSummary(TypedDict):
    predicted_bytes: int
    measured_bytes: int | None
    predicted_tensor_bytes: int
    measured_tensor_bytes: int | None
    predicted_host_bytes: int
    measured_host_bytes: int | None
    seconds: float


class AmendmentSummary(TypedDict):
    step: int
    """The last step under the settings before."""
    made: str
    changes: list[str]


class Summary(TypedDict):
    format: int
    status: Status
    family: str
    model_title: str
    licence: str | None
    """The base model's terms, in a line."""
    step: int
    steps: int
    best_step: int | None
    """The checkpoint with the least validation loss."""
    amendments: list[AmendmentSummary]
    device: str
    processes: int
    budget_bytes: int
    lossy: list[str]
    """The `memory` keys that gave up accuracy, in any launch."""
    memory: dict[str, Any]
    trial: dict[str, Any] | None
    """What the run tried of the tuned path, and what it kept."""
    data: list[str]
    phases: dict[str, PhaseSummary]
    """Of the last launch."""
    measured_by: str
    versions: dict[str, str]
