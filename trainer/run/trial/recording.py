"""Keeps a run's record true to the path that it is on, which a resumed run then takes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from trainer.engine.tuning import Tuner
from trainer.preflight.planning.plan import Plan
from trainer.preflight.planning.tuned_path import TUNED_KEYS
from trainer.run.journal import Journal
from trainer.run.trial.verdicts import TrialResult


@dataclass(frozen=True)
class PathRecorder:
    plan: Plan
    tuner: Tuner
    trial: TrialResult
    journal: Journal
    adopt: Callable[[Plan], None]
    """Is given the plan with only the parts that are on, for any later attempt."""

    def record(self) -> None:
        path = self.tuner.path
        plan = replace(self.plan, settings=self.plan.settings.but(**{key: getattr(path, key) for key in TUNED_KEYS}))
        self.adopt(plan)
        self.journal.record_trial(plan, replace(self.trial, path=path))

    def fall_back(self, error: Exception) -> bool:
        """`Tuner.fall_back`, recorded."""
        has_fallen_back = self.tuner.fall_back(error)
        if has_fallen_back:
            self.record()
        return has_fallen_back
