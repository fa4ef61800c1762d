"""Each part of the tuned path is kept only if it agrees with the plain path, fits the budget, and is faster."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trainer.devices.process_group import ProcessGroup
from trainer.engine.trainee import Trainee
from trainer.engine.tuning import ExecutionPath, Tuner
from trainer.errors import Failure
from trainer.events import progress, say, warn
from trainer.families.parts.component import Fields
from trainer.preflight.planning.options import pinned
from trainer.preflight.planning.plan import Plan, size_text
from trainer.preflight.planning.tuned_path import TUNED_KEYS, repays_trying_attention, room_for_tuning
from trainer.run.trial.agreement import disagreement, loss_of_direction
from trainer.run.trial.kernel_audit import KernelAudit
from trainer.run.trial.passes import TrialPasses
from trainer.run.trial.verdicts import RememberedTrial, TrialResult, Verdict
from trainer.text import first_line

_LEAST_SPEED_UP = 1.01
_TIMED_ROUNDS = 3
_STILL_ROUNDED = " The weights are still rounded to 8 bits: memory.matmul=exact avoids that, if an exact plan fits."


@dataclass(frozen=True)
class Candidate:
    part: str
    value: Any
    must_be_faster: bool
    """Not if the user asked for it, or the run has had it so far."""


_Judge = Callable[[ExecutionPath, Candidate], Verdict]


def run_trial(
    plan: Plan,
    trainee: Trainee,
    tuner: Tuner,
    rows: Sequence[Fields],
    group: ProcessGroup,
    earlier: ExecutionPath | None = None,
) -> TrialResult:
    """Leaves the tuner on the path that passed, and the weights and random state as they were.

    `rows` are one pass's. `earlier` is the path that a resumed run has had. All processes call this together.
    """
    candidates = _candidates(plan, trainee, tuner.can_overlap_copies, earlier)
    result = TrialResult(ExecutionPath())
    if candidates:
        cards = group.gather(group.device.card().name)
        memory = RememberedTrial((cards, plan.work.for_tracing, plan.settings, candidates))
        remembered = group.on_main(memory.read)
        if remembered and _still_fits(remembered, plan):
            result = replace(remembered, is_remembered=True)
        else:
            passes = TrialPasses(trainee, tuner, group.device, plan.settings, rows)
            with progress("Trying the tuned path"), passes.leaving_no_trace():
                result = _Trial(plan, passes, tuner, group).run(candidates, memory)
            group.on_main(lambda: memory.write(result))
    tuner.switch(result.path)
    _explain(result, candidates)
    return result


def _candidates(
    plan: Plan, trainee: Trainee, can_overlap_copies: bool, earlier: ExecutionPath | None
) -> list[Candidate]:
    """In the order of the trial. Kernels come before compiling, which fixes them; graphs record all the rest."""
    settings, candidates = plan.settings, []
    if settings.shard:  # a process that failed inside a sharded block could not be heard
        return []
    if can_overlap_copies and (trainee.networks.placed.streamer or settings.offload_activations):
        candidates.append(Candidate("overlapped_copies", True, must_be_faster=False))
    kernels = plan.target.card.backend.attention_kernels
    if earlier and earlier.attention in kernels:
        candidates.append(Candidate("attention", earlier.attention, must_be_faster=False))
    elif earlier is None and repays_trying_attention(plan.work):
        candidates += [Candidate("attention", kernel, must_be_faster=True) for kernel in kernels]
    if settings.matmul != "exact":
        # A model too small to need a plan is there to rehearse the arithmetic, and not to gain from it.
        is_timed = bool(plan.phases) and not (earlier and earlier.matmul)
        candidates.append(Candidate("matmul", True, must_be_faster=is_timed))
    for key in TUNED_KEYS:
        if getattr(settings, key):
            was_on = earlier is not None and getattr(earlier, key)
            candidates.append(Candidate(key, True, must_be_faster=not was_on and key not in pinned(plan.work)))
    return candidates


def _still_fits(result: TrialResult, plan: Plan) -> bool:
    return all(verdict.extra_bytes <= room_for_tuning(plan) for verdict in result.verdicts if verdict.kept)


class _Trial:
    def __init__(self, plan: Plan, passes: TrialPasses, tuner: Tuner, group: ProcessGroup) -> None:
        self._plan, self._passes, self._tuner, self._group = plan, passes, tuner, group
        # Running out of memory on the plain path is the plan's fault, and the run recovers as from any step's.
        self._plain, self._plain_bytes = group.together(lambda: passes.observe(ExecutionPath()))
        self._rounded = group.together(passes.off_by_a_rounding)
        self._in_8_bits = self._rounded, self._plain_bytes
        """In their place for a path with 8-bit products, whose coarser rounding and memory the plan has accepted."""

    def run(self, candidates: list[Candidate], memory: RememberedTrial) -> TrialResult:
        """8-bit products gain most once compiled, so they are timed last. If they lose, the rest is tried anew."""
        result = self._in_turn(candidates, memory, {})
        matmul = next((each for each in candidates if each.part == "matmul" and each.must_be_faster), None)
        if not (matmul and result.path.matmul):
            return result
        verdict = self._of_all(self._time_matmul, result.path, matmul)
        if not verdict.kept:
            return self._in_turn(candidates, memory, {matmul: verdict})
        return replace(result, verdicts=[verdict if each.part == "matmul" else each for each in result.verdicts])

    def _in_turn(
        self, candidates: list[Candidate], memory: RememberedTrial, settled: dict[Candidate, Verdict]
    ) -> TrialResult:
        path, verdicts = ExecutionPath(), []
        for candidate in candidates:
            judge = self._judge_matmul if candidate.part == "matmul" else self._judge
            verdicts.append(settled.get(candidate) or self._of_all(judge, path, candidate))
            if verdicts[-1].kept:
                path = replace(path, **{candidate.part: candidate.value})
            if not all(self._group.gather(self._device_answers())):
                reason = "the device stopped answering during the trial"
                rest = [Verdict(each.part, each.value, False, reason) for each in candidates[len(verdicts) - 1 :]]
                before = [replace(verdict, is_lasting=True) for verdict in verdicts[:-1]]
                self._group.on_main(partial(memory.write, TrialResult(path, before + rest)))
                raise Failure(
                    f"The device stopped answering after a trial of {rest[0].title}: {verdicts[-1].reason}",
                    "Run the same command. It will train without that.",
                )
            self._tuner.switch(path)
            self._group.device.release()
        return TrialResult(path, verdicts)

    def _device_answers(self) -> bool:
        """After some faults, such as a kernel's illegal access, it refuses everything until the process ends."""
        try:
            self._group.device.synchronize()
        except RuntimeError:
            return False
        return True

    def _of_all(self, judge: _Judge, path: ExecutionPath, candidate: Candidate) -> Verdict:
        """One process's objection is everyone's."""
        found = self._group.gather(self._group.together(partial(self._verdict, judge, path, candidate)))
        return next((verdict for verdict in found if not verdict.kept), found[0])

    def _verdict(self, judge: _Judge, path: ExecutionPath, candidate: Candidate) -> Verdict:
        reason = "the plain path's results were not finite, so nothing can be compared"
        try:
            if self._plain.is_finite and self._rounded.is_finite:
                return judge(path, candidate)
        except Exception as error:  # compilers, kernels and captures each fail in ways of their own
            reason = "it ran out of memory" if self._group.device.is_out_of_memory(error) else first_line(error)
        return Verdict(candidate.part, candidate.value, False, reason, is_lasting=False)

    def _judge(self, path: ExecutionPath, candidate: Candidate) -> Verdict:
        verdict, tried = (
            partial(Verdict, candidate.part, candidate.value),
            replace(path, **{candidate.part: candidate.value}),
        )
        rounded, usual_bytes = self._in_8_bits if path.matmul else (self._rounded, self._plain_bytes)
        result, nbytes = self._passes.observe(tried)
        extra = nbytes - usual_bytes
        if problem := disagreement(result, self._plain, rounded):
            return verdict(False, problem)
        if extra > room_for_tuning(self._plan):
            return verdict(False, f"it took {size_text(extra)} more memory, which is over the budget", is_lasting=False)
        if not candidate.must_be_faster:
            return verdict(True, "it agrees with the plain path", extra_bytes=extra)
        return self._timed(candidate, path, tried, extra)

    def _judge_matmul(self, path: ExecutionPath, candidate: Candidate) -> Verdict:
        result, nbytes = self._passes.observe(replace(path, matmul=True))
        with KernelAudit() as audit:
            self._in_8_bits = self._passes.off_by_a_rounding(), nbytes
        problem = audit.problem or loss_of_direction(result, self._plain)
        return Verdict(candidate.part, candidate.value, problem is None, problem or "it agrees with the plain path")

    def _time_matmul(self, path: ExecutionPath, candidate: Candidate) -> Verdict:
        """Against expanded weights, for which `auto` compiles nothing."""
        return self._timed(candidate, replace(path, matmul=False, compile=False), path)

    def _timed(self, candidate: Candidate, path: ExecutionPath, tried: ExecutionPath, extra: int = 0) -> Verdict:
        verdict = partial(Verdict, candidate.part, candidate.value)
        # In turn, so that a card that is warming up, or other load, hits both alike.
        ratios = [self._passes.seconds(path) / self._passes.seconds(tried) for _ in range(_TIMED_ROUNDS)]
        speed_up = statistics.median(ratios)
        if speed_up < _LEAST_SPEED_UP:
            return verdict(False, f"it was no faster ({speed_up:.2f}x)", speed_up, extra)
        return verdict(True, f"{speed_up:.2f}x as fast", speed_up, extra)


def _explain(result: TrialResult, candidates: list[Candidate]) -> None:
    source = " (from an earlier trial)" if result.is_remembered else ""
    for candidate, verdict in zip(candidates, result.verdicts, strict=True):
        if verdict.kept and candidate.must_be_faster:
            say(f"Training with {verdict.title}: {verdict.reason}{source}.")
        elif not verdict.kept:
            tell = warn if verdict.speed_up is None else say
            rest = _STILL_ROUNDED if candidate.part == "matmul" else ""
            tell(f"Training without {verdict.title}: {verdict.reason.rstrip('.')}{source}.{rest}")
