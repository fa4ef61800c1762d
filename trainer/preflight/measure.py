"""The rehearsal on real tensors, watched by the real allocator."""

import gc
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from trainer.memory.transport import transport_for
from trainer.models.model import Model
from trainer.models.synthetic import pooled_model
from trainer.preflight.plan import Plan
from trainer.preflight.planner import class_image_settings
from trainer.preflight.rehearsal import Rehearsal

_MARK = "fitbooth phase "


@dataclass
class Peak:
    tensor_bytes: int = 0
    reserved_bytes: int = 0
    """What the allocator held, its slack included."""


class AllocatorWatch:
    """Peaks by phase: from CUDA's allocator's statistics, or on a CPU from the profiler's memory events."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cuda = device, device.type == "cuda"
        self.peaks: dict[str, Peak] = {}

    @contextmanager
    def watching(self) -> Iterator["AllocatorWatch"]:
        gc.collect()
        profiler = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
        with nullcontext() if self._is_cuda else profiler:
            yield self
        if not self._is_cuda:
            self._read_events(profiler.kineto_results.events())  # type: ignore[union-attr]

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        gc.collect()
        peak = self.peaks.setdefault(name, Peak())
        if not self._is_cuda:
            with torch.profiler.record_function(_MARK + name):
                yield
            return
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        yield
        peak.tensor_bytes = max(peak.tensor_bytes, torch.cuda.max_memory_allocated(self._device))
        peak.reserved_bytes = max(peak.reserved_bytes, torch.cuda.max_memory_reserved(self._device))

    def _read_events(self, events: list) -> None:
        changes = sorted(((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"), key=lambda e: e[0])
        for mark in (event for event in events if event.name().startswith(_MARK)):
            peak, start, end = self.peaks[mark.name().removeprefix(_MARK)], mark.start_ns(), mark.end_ns()
            live = sum(nbytes for when, nbytes in changes if when < start)
            for nbytes in (0, *(nbytes for when, nbytes in changes if start <= when <= end)):
                live += nbytes
                peak.tensor_bytes = peak.reserved_bytes = max(peak.tensor_bytes, live)


@dataclass(frozen=True)
class Measurement:
    peaks: dict[str, Peak]
    step_seconds: float
    """The median after the first. On a CPU the profiler slows it."""


def measure(plan: Plan, device: torch.device, steps: int = 2, model: Model | None = None) -> Measurement:
    """Runs the plan's phases with random weights."""
    work, settings, transport = plan.work, plan.settings, transport_for(device)
    model = model or pooled_model(work.family, work.stored_dtypes[work.family.denoiser])
    rehearsal, durations = Rehearsal(work, settings, model, transport), []
    with AllocatorWatch(device).watching() as watch:
        for name, encoders in (("class_images", work.family.encoders), ("encode_text", work.frozen_encoders)):
            for encoder in encoders if name in plan.phases else ():
                with watch.phase(name):
                    rehearsal.encode_text(encoder)
        if "class_images" in plan.phases:
            drawing = Rehearsal(work, class_image_settings(settings, plan.blocks), model, transport)
            with watch.phase("class_images"):
                drawing.denoise(drawing.load_for_generation(), work.class_images)
            with watch.phase("class_images"):
                drawing.decode(work.class_images, for_training=True)
        if "encode_images" in plan.phases:
            with watch.phase("encode_images"):
                rehearsal.encode_images()
        with watch.phase("load"):
            trainee = rehearsal.load()
        with watch.phase("train"):
            passes = rehearsal.passes(trainee, work.passes(settings.micro_batch))
            passes = passes * rehearsal.telling_passes() if len(passes) == 1 else passes
            for _ in range(steps):
                started = time.perf_counter()
                rehearsal.backward(trainee, passes)
                rehearsal.update(trainee)
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                durations.append(time.perf_counter() - started)
        if "sample" in plan.phases:
            with watch.phase("sample"):
                rehearsal.sample(trainee)
        with watch.phase("save"):
            rehearsal.save(trainee)
    return Measurement(watch.peaks, statistics.median(durations[1:] or durations))
