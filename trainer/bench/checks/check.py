"""What a check is, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.devices.device import Device
from trainer.preflight.planning.target import Target

Facts = dict[str, Any]
"""For the report. `status` is one of the five below."""

PASSED, FAILED, SKIPPED, NOT_RUN = "passed", "failed", "skipped", "not run"
MEASURED = "measured"
"""For figures that are neither right nor wrong."""


@dataclass(frozen=True)
class Machine:
    present: Target
    """As it was before any check ran."""
    device: Device
    scratch: Path
    """A folder of the check's own. Its parent lasts for all checks."""


@dataclass(frozen=True)
class Check:
    """Each of its functions runs in a new process."""

    name: str
    run: Callable[[Machine], Facts]
    plan: Callable[[Target], object] | None = None
    """Makes the traces that `run` will need, without the card."""
    prelude: Callable[[Machine], object] | None = None
    """Runs first, and may end its own process."""


class Skip(Exception):
    """This machine cannot hold the case. That says nothing against the trainer."""


def judged(problems: list[str], **facts: Any) -> Facts:
    if problems:
        return {"status": FAILED, "reason": "; ".join(problems), **facts}
    return {"status": PASSED, **facts}
