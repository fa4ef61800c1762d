"""Choosing how a captioning model lies on the card. Every choice computes with the true weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trainer.captioning.instructions import Instruction
from trainer.captioning.model import VisionLanguageModel
from trainer.captioning.sizes import Sizes
from trainer.errors import DoesNotFit
from trainer.memory.placement import Layout
from trainer.memory.settings import DTYPES, Settings
from trainer.preflight.planning.allowances import Need, need_of
from trainer.preflight.planning.plan import size_text
from trainer.preflight.planning.target import Target
from trainer.weights import Weights

SMALL_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"

_BATCHES = (8, 4, 2, 1)
_SHARE_AFTER_RUNNING_OUT = 0.8


@dataclass(frozen=True)
class CaptionPlan:
    layout: Layout
    batch: int
    need: Need


class Fitter:
    def __init__(
        self,
        model: VisionLanguageModel,
        target: Target,
        instructions: Sequence[Instruction],
        weights: Weights | None = None,
    ) -> None:
        """`instructions` has one for each picture."""
        self.target, self._name = target, model.name
        backend = target.card.backend
        # Never fp16: language models that were trained in bf16 overflow in it.
        self._precision = "bf16" if target.card.bf16 and not backend.is_fastest_in_fp32 else "fp32"
        self._layout = Layout(DTYPES[self._precision], compact=not backend.is_fastest_in_fp32)
        self._batches = sorted({min(batch, len(instructions)) for batch in _BATCHES}, reverse=True)
        self.sizes = Sizes(model, self._layout, instructions, weights)

    def best(self) -> CaptionPlan:
        """Raises `DoesNotFit`."""
        if plan := self._first_within(self.target):
            return plan
        need, target = self._leanest().need, self.target
        short = f"{size_text(need.device_bytes)} on the {target.card.name}, which has {size_text(target.budget)} for it"
        if need.device_bytes <= target.budget:
            short = f"{size_text(need.host_bytes)} of RAM, and {size_text(target.ram)} is free"
        raise DoesNotFit(f"{self._name} does not fit: it needs at least {short}.", self._remedy)

    def leaner_than(self, failed: CaptionPlan) -> CaptionPlan:
        """For a plan that ran out of memory. Raises `DoesNotFit` after the leanest."""
        leanest = self._leanest()
        if failed.need.device_bytes <= leanest.need.device_bytes:
            raise DoesNotFit(f"{self._name} ran out of memory, even one picture and one block at a time.", self._remedy)
        budget = int(_SHARE_AFTER_RUNNING_OUT * failed.need.device_bytes)
        return self._first_within(replace(self.target, budget=budget)) or leanest

    def described(self, plan: CaptionPlan) -> str:
        streamed, blocks = len(plan.layout.streamed), len(self.sizes.blocks.all)
        source = "the disk" if plan.layout.from_disk else "RAM"
        where = f"{streamed} of {blocks} blocks streamed from {source}" if streamed else "all of it loaded"
        return (
            f"{self._name} on the {self.target.card.name}: {self._precision}, {where}, {plan.batch} at a time, "
            f"{size_text(plan.need.device_bytes)} of {size_text(self.target.budget)}."
        )

    @property
    def _remedy(self) -> str:
        smaller = "" if self._name == SMALL_MODEL else f", or name a smaller --model, such as {SMALL_MODEL}"
        return f"Close other programs, raise any --vram that you gave{smaller}. The same command goes on."

    def _first_within(self, target: Target) -> CaptionPlan | None:
        return next((plan for plan in self._plans() if plan.need.fits(target)), None)

    def _plans(self) -> Iterator[CaptionPlan]:
        """Fastest first. A streamed block is copied once for a whole batch, so there the batch comes first."""
        backend = self.target.card.backend
        for batch in self._batches if backend.gains_from_batches else [1]:
            yield self._plan(batch, 0, from_disk=False)
        for batch in self._batches:
            for from_disk in [True] if backend.shares_host_memory else [False, True]:
                for count in range(1, len(self.sizes.blocks.all) + 1):
                    yield self._plan(batch, count, from_disk)

    def _leanest(self) -> CaptionPlan:
        return self._plan(1, len(self.sizes.blocks.all), from_disk=True)

    def _plan(self, batch: int, count: int, from_disk: bool) -> CaptionPlan:
        layout = replace(self._layout, streamed=self.sizes.blocks.streamed(count), from_disk=from_disk)
        usage = self.sizes.usage(batch, layout.streamed, from_disk)
        return CaptionPlan(layout, batch, need_of(usage, self.target, Settings()))
