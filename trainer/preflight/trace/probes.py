"""Traces of a shallow copy of the model, cut at its blocks' borders, to be pieced together at full depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer.adapters.frozen import layer_of, moved
from trainer.adapters.targets import OnLayers
from trainer.engine.build import set_checkpointing
from trainer.engine.trainee import Trainee
from trainer.memory.settings import Settings
from trainer.preflight.trace.block_sizes import BlockSizes
from trainer.preflight.trace.dry_run import DryTraining
from trainer.preflight.trace.memo import remembered
from trainer.preflight.trace.stage import Stage
from trainer.preflight.trace.tracer import DEVICE, HOST, Tracer
from trainer.preflight.trace.traces import Traces
from trainer.preflight.trace.usage import Cost, Usage

ALL_BLOCKS = 10_000


@dataclass(frozen=True)
class Segment:
    """From one border to the next. Bytes are relative to its start."""

    change: float = 0
    peak: float = 0
    host_change: float = 0
    cost: Cost = Cost()

    def toward(self, other: "Segment", distance: float) -> "Segment":
        return Segment(
            self.change + distance * (other.change - self.change),
            self.peak + distance * (other.peak - self.peak),
            self.host_change + distance * (other.host_change - self.host_change),
            self.cost + (other.cost - self.cost) * distance,
        )


@dataclass(frozen=True)
class StepProbe:
    segments: dict[str, Segment]
    """Named `start`, `update`, and `PASS forward BLOCK` or `PASS backward BLOCK`."""
    convolution_bytes: int


class Probes:
    """For one choice of the settings that decide what is loaded."""

    def __init__(self, traces: Traces, settings: Settings) -> None:
        work = traces.work.for_tracing
        self.block_sizes = traces.block_sizes(settings)
        self.settings = settings.but(precompute_modulation=self.block_sizes.can_precompute)
        shallow = replace(work, family=work.family.shallow(), start={})
        bare = Traces(shallow, traces.backend).block_sizes(settings, training=False)
        self.alike = _alike_blocks(self.block_sizes, bare)
        in_shallow = {layer: self._in_shallow(layer) for layer in map(layer_of, work.training_adapter)}
        shallow = replace(shallow, training_adapter=moved(work.training_adapter, in_shallow))
        if work.recipe.method == "lora":
            lora = OnLayers.of(work.recipe.lora, map(self._in_shallow, self.block_sizes.adapted))
            shallow = replace(shallow, recipe=work.recipe.but(lora=lora))
        self._traces = Traces(shallow, traces.backend)
        self.shallow_sizes = self._traces.block_sizes(settings)

    @cached_property
    def loaded(self) -> Usage:
        return remembered(Usage, self._key("load"), lambda: self._loaded[2])

    def step(self, rows: int, passes: int, **checkpointing: Any) -> StepProbe:
        """One optimizer step of `passes` passes with `rows` rows each, under these checkpointing settings."""
        settings = self.settings.but(micro_batch=rows, **checkpointing)

        def trace() -> StepProbe:
            stage, training, loaded = self._loaded
            work, trainee, training.dry_run = training.work, training.trainee, stage.dry_run(settings)
            with stage.phase():
                set_checkpointing(work.family, trainee.networks.placed, work.changes, settings, stage.transport)
                batches = training.passes(passes)
                with _Borders(stage, loaded).watching(trainee) as borders:
                    training.stepper.take(0, batches)
            return StepProbe(borders.segments, stage.usage().convolution_bytes)

        return remembered(StepProbe, self._key("step", settings, passes), trace)

    def sample(self, sample_batch: int) -> Usage:
        """What denoising adds to the loaded trainee. Without gradients, depth makes no difference."""
        settings = self.settings.but(sample_batch=sample_batch)

        def trace() -> Usage:
            stage, training, loaded = self._loaded
            training.dry_run = stage.dry_run(settings)
            with stage.phase():
                training.denoise()
            return replace(stage.usage(), tensor_bytes=stage.usage().tensor_bytes - loaded.tensor_bytes, host_bytes=0)

        return remembered(Usage, self._key("sample", settings), trace)

    def _key(self, *arguments: object) -> object:
        return "probe", self._traces.work, self._traces.backend, self.settings, arguments

    @cached_property
    def _loaded(self) -> tuple[Stage, DryTraining, Usage]:
        stage = Stage(self._traces.work.shape, self._traces.backend)
        training = stage.load(self._traces.work, self.settings)
        stage.tracer.begin()
        return stage, training, stage.usage()

    def _in_shallow(self, layer: str) -> str:
        block = next((name for name in self.alike if layer.startswith(f"{name}.")), None)
        return layer if block is None else self.alike[block] + layer.removeprefix(block)


def _alike_blocks(full: BlockSizes, shallow: BlockSizes) -> dict[str, str]:
    """In each list of blocks, the first stands for the first, the last for the last, the second for the rest."""

    def lists(block_sizes: BlockSizes) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for block in block_sizes.blocks:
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
        self._host, self._cost = self._tracer.live[HOST], self._tracer.cost
        self._tracer.take_recent_peak()

    @contextmanager
    def watching(self, trainee: Trainee) -> Iterator["_Borders"]:
        placed = trainee.networks.placed
        hooks = [placed.module.register_forward_pre_hook(self._next_pass)]
        for name in placed.runners:
            block = placed.module.get_submodule(name)
            hooks += [block.register_forward_pre_hook(partial(self._enter, name))]
            hooks += [block.register_forward_hook(partial(self._leave, name))]
        accumulate = trainee.accumulate

        def accumulate_and_cross(*arguments: Any) -> Tensor:
            loss = accumulate(*arguments)
            self.cross("update")
            return loss

        with patch.object(trainee, "accumulate", accumulate_and_cross):
            yield self
        self.cross("end")
        for hook in hooks:
            hook.remove()

    def cross(self, name: str, gradient: Tensor | None = None) -> None:
        if name == self._name or name in self.segments:
            return
        tracer = self._tracer
        device, host, cost, peak = tracer.live[DEVICE], tracer.live[HOST], tracer.cost, tracer.take_recent_peak()
        self.segments[self._name] = Segment(
            device - self._device, peak - self._device, host - self._host, cost - self._cost
        )
        self._name, self._device, self._host, self._cost = name, device, host, cost

    def _next_pass(self, module: Any, inputs: Any) -> None:
        self._pass += 1

    def _enter(self, name: str, module: Any, inputs: Any) -> None:
        self.cross(f"{self._pass} forward {name}")

    def _leave(self, name: str, module: Any, inputs: Any, outputs: Any) -> None:
        for output in tree_leaves(outputs):
            if output is not None and output.requires_grad:
                output.register_hook(partial(self.cross, f"{self._pass} backward {name}"))
