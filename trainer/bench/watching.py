"""A real `train`, with its plans and its allocator's peaks noted."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from trainer.devices.device import AllocatorWatch, Device, Peak
from trainer.devices.observations import Observation
from trainer.events import Message, listening
from trainer.preflight.planning.plan import Plan, Planned
from trainer.run.calibrator import Observed
from trainer.run.meter import PhaseEnded, PhaseStarted


@dataclass
class Watched:
    plans: list[Plan] = field(default_factory=list)
    """More than one if the run had to plan again."""
    peaks: dict[str, Peak] = field(default_factory=dict)
    steps: int = 0
    warnings: list[str] = field(default_factory=list)
    observation: Observation | None = None


@contextmanager
def watching(device: Device, with_peaks: bool = True) -> Iterator[Watched]:
    """Around one run. The result is whole once the block has ended. Watching for peaks may slow the run."""
    watched = Watched()

    def note(event: object) -> None:
        if isinstance(event, Planned):
            watched.plans.append(event.plan)
        if isinstance(event, Observed):
            watched.observation = event.observation
        if isinstance(event, Message) and event.tone == "warning":
            watched.warnings.append(event.text)
        if event == PhaseStarted("train"):
            watched.steps += 1
        if isinstance(event, PhaseEnded) and event.peak:
            watched.peaks.setdefault(event.name, Peak()).raise_to(event.peak)

    with listening(note):
        if device.backend.keeps_count or not with_peaks:
            yield watched
            return
        with device.watch_allocator() as watch, listening(_PhaseMarker(watch)):
            yield watched
        watched.peaks = watch.peaks


class _PhaseMarker:
    def __init__(self, watch: AllocatorWatch) -> None:
        self._watch = watch
        self._open: list[AbstractContextManager] = []

    def __call__(self, event: object) -> None:
        if isinstance(event, PhaseStarted):
            self._open.append(self._watch.phase(event.name))
            self._open[-1].__enter__()
        elif isinstance(event, PhaseEnded):
            self._open.pop().__exit__(None, None, None)
