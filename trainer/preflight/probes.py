"""Traces of a shallow copy of the model, cut at its blocks' borders, to be pieced together at full depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from trainer.engine.build import set_checkpointing
from trainer.engine.trainee import Trainee
from trainer.memory.settings import Settings
from trainer.preflight.census import Census
from trainer.preflight.memo import remembered
from trainer.preflight.stage import Stage
from trainer.preflight.tracer import DEVICE, HOST, Tracer
from trainer.preflight.traces import Traces
from trainer.preflight.usage import Usage, Work

ALL_BLOCKS = 10_000


@dataclass(frozen=True)
class Segment:
    """From one border to the next. Bytes are relative to its start."""

    change: float = 0
    peak: float = 0
    host_change: float = 0
    work: Work = Work()

    def toward(self, other: "Segment", distance: float) -> "Segment":
        return Segment(
            self.change + distance * (other.change - self.change),
            self.peak + distance * (other.peak - self.peak),
            self.host_change + distance * (other.host_change - self.host_change),
            self.work + (other.work - self.work) * distance,
        )


@dataclass(frozen=True)
class StepProbe:
    segments: dict[str, Segment]
    """Named `start`, `update`, and `PASS forward BLOCK` or `PASS backward BLOCK`."""
    convolution_bytes: int


class Probes:
    """For one choice of the settings that decide what is loaded."""

    def __init__(self, traces: Traces, settings: Settings) -> None:
        work = traces.work
        self.census = traces.census(settings)
        self.settings = settings.but(precompute_modulation=self.census.can_precompute)
        shallow = replace(work, family=work.family.shallow(), start={})
        bare = Traces(shallow, traces.cuda).census(settings, training=False)
        self.alike = _alike_blocks(self.census, bare)
        if work.recipe.method == "lora":
            lora = work.recipe.lora.but(targets=self._shallow_targets(), blocks=None)
            shallow = replace(shallow, recipe=work.recipe.but(lora=lora))
        self._traces = Traces(shallow, traces.cuda)
        self.shallow_census = self._traces.census(settings)

    @cached_property
    def loaded(self) -> Usage:
        return remembered(Usage, self._traces.key("probe load", self.settings), lambda: self._loaded[2])

    def step(self, rows: int, passes: int, **checkpointing: Any) -> StepProbe:
        settings = self.settings.but(micro_batch=rows, **checkpointing)

        def trace() -> StepProbe:
            stage, trainee, loaded = self._loaded
            stage.settings = settings
            with stage.phase() as rehearsal:
                set_checkpointing(
                    stage.work.family, trainee.networks.placed, stage.work.changes, settings, stage.transport
                )
                batches = rehearsal.passes(trainee, passes)
                with _Borders(stage, loaded).watching(trainee) as borders:
                    rehearsal.backward(trainee, batches)
                    borders.cross("update")
                    stage.update(rehearsal, trainee)
            return StepProbe(borders.segments, stage.usage().convolution_bytes)

        return remembered(StepProbe, self._traces.key("probe step", settings, passes), trace)

    def sample(self, sample_batch: int) -> Usage:
        """What denoising adds to the loaded trainee. Without gradients, depth makes no difference."""
        settings = self.settings.but(sample_batch=sample_batch)

        def trace() -> Usage:
            stage, trainee, loaded = self._loaded
            stage.settings = settings
            with stage.phase() as rehearsal:
                rehearsal.denoise(trainee.networks, stage.work.samples)
            return replace(stage.usage(), tensor_bytes=stage.usage().tensor_bytes - loaded.tensor_bytes, host_bytes=0)

        return remembered(Usage, self._traces.key("probe sample", settings), trace)

    @cached_property
    def _loaded(self) -> tuple[Stage, Trainee, Usage]:
        stage = Stage(self._traces.work, self.settings, self._traces.cuda)
        trainee = stage.load()
        stage.tracer.begin()
        return stage, trainee, stage.usage()

    def _shallow_targets(self) -> list[str]:
        def in_shallow(layer: str) -> str:
            block = next((name for name in self.alike if layer.startswith(f"{name}.")), None)
            return layer if block is None else self.alike[block] + layer.removeprefix(block)

        return list(dict.fromkeys(map(in_shallow, self.census.adapted)))


def _alike_blocks(full: Census, shallow: Census) -> dict[str, str]:
    """In each list of blocks, the first stands for the first, the last for the last, the second for the rest."""

    def lists(census: Census) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for block in census.blocks:
            found.setdefault(block.name.rpartition(".")[0], []).append(block.name)
        return found

    alike, short = {}, lists(shallow)
    for parent, names in lists(full).items():
        few = short[parent]
        for index, name in enumerate(names):
            alike[name] = name if len(few) == len(names) else few[-1 if name == names[-1] else min(index, 1)]
    return alike


class _Borders:
    def __init__(self, stage: Stage, loaded: Usage) -> None:
        self._tracer: Tracer = stage.tracer
        self.segments: dict[str, Segment] = {}
        self._name, self._pass = "start", -1
        self._device = loaded.tensor_bytes - loaded.parts.get("gathered blocks", 0)
        self._host, self._work = self._tracer.live[HOST], self._tracer.work
        self._tracer.take_recent_peak()

    @contextmanager
    def watching(self, trainee: Trainee) -> Iterator["_Borders"]:
        placed = trainee.networks.placed
        hooks = [placed.module.register_forward_pre_hook(self._next_pass)]
        for name in placed.runners:
            block = placed.module.get_submodule(name)
            hooks += [block.register_forward_pre_hook(partial(self._enter, name))]
            hooks += [block.register_forward_hook(partial(self._leave, name))]
        yield self
        self.cross("end")
        for hook in hooks:
            hook.remove()

    def cross(self, name: str, gradient: Tensor | None = None) -> None:
        if name == self._name or name in self.segments:
            return
        tracer = self._tracer
        device, host, work, peak = tracer.live[DEVICE], tracer.live[HOST], tracer.work, tracer.take_recent_peak()
        self.segments[self._name] = Segment(
            device - self._device, peak - self._device, host - self._host, work - self._work
        )
        self._name, self._device, self._host, self._work = name, device, host, work

    def _next_pass(self, module: Any, inputs: Any) -> None:
        self._pass += 1

    def _enter(self, name: str, module: Any, inputs: Any) -> None:
        self.cross(f"{self._pass} forward {name}")

    def _leave(self, name: str, module: Any, inputs: Any, outputs: Any) -> None:
        for output in [outputs] if isinstance(outputs, Tensor) else outputs:
            if output.requires_grad:
                output.register_hook(partial(self.cross, f"{self._pass} backward {name}"))
