"""The full model's training step under any settings, pieced together from probes without a further trace."""

import math
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from trainer.memory import blocks as choose
from trainer.memory.settings import DTYPES, Settings
from trainer.preflight.planning.trained_bytes import StreamedBytes, TrainedBytes
from trainer.preflight.trace.dry_run import COPIES_TO_CHECK_A_TENSOR
from trainer.preflight.trace.probes import ALL_BLOCKS, Probes, Segment
from trainer.preflight.trace.usage import Cost
from trainer.preflight.workload import Workload


@dataclass(frozen=True)
class StepEstimate:
    peaks: tuple[tuple[float, str | None], ...]
    """Above what is loaded, in turn. Each is with the block whose gradients stay from then on, if any."""
    convolution_bytes: int
    host_bytes: int
    cost: Cost
    """Of the whole optimizer step."""


class Moment(NamedTuple):
    nbytes: int
    """Above what is loaded."""
    activation_bytes: int


class Estimator:
    def __init__(self, work: Workload, probes: Probes) -> None:
        self._work, self.probes = work, probes
        block_sizes, shallow, loaded = probes.block_sizes, probes.shallow_sizes, probes.loaded
        self._share = 1 / work.processes if probes.settings.shard else 1.0
        self.trained = TrainedBytes(work.recipe, probes.settings, block_sizes)
        shallow_trained = TrainedBytes(work.recipe, probes.settings, shallow)
        self._depth = self.trained.weights / max(shallow_trained.weights, 1)
        self._is_full = work.recipe.method == "full"
        self._gradients_pile_up = self._is_full and not probes.settings.step_in_backward
        shallow_frozen = shallow.frozen_bytes(0, probes.settings.precompute_modulation)[0]
        deeper = (self.trained.between_steps - shallow_trained.between_steps) * (self._share if self._is_full else 1)
        self._besides_frozen = loaded.tensor_bytes - shallow_frozen * self._share + deeper
        self.saving_bytes = self.trained.between_steps + self.trained.weights
        """On the host: all of an adapter, or a whole model's largest tensor."""
        if self._is_full:
            largest = max(math.prod(shape) for shapes in block_sizes.trained_shapes.values() for shape in shapes)
            size = 4 if work.recipe.optimizer.name == "adamw" else DTYPES[probes.settings.master_weights].itemsize
            self.saving_bytes = int((1 + COPIES_TO_CHECK_A_TENSOR) * largest * size)
        first = next((i for i, block in enumerate(block_sizes.blocks) if block_sizes.trained[block.name]), 0)
        reached_from_below = work.recipe.train.text_encoder or block_sizes.trained[""]
        self._without_backward = {block.name for block in block_sizes.blocks[: 0 if reached_from_below else first]}
        self._segments = cache(self._segments_at)
        self.loaded = cache(self._loaded)
        self._streamed_blocks = cache(lambda count: choose.streamed(block_sizes.blocks, count))

    def _loaded(self, streamed_blocks: int, precomputed: bool) -> tuple[int, StreamedBytes]:
        """Bytes on the device, and streamed."""
        if self._is_full:
            streamed = self.trained.streaming(streamed_blocks)
            resident = sum(self.probes.block_sizes.frozen.values()) + streamed.slots - streamed.weights - streamed.state
        else:
            resident, frozen = self.probes.block_sizes.frozen_bytes(streamed_blocks, precomputed)
            streamed = StreamedBytes(frozen)
        return int(self._besides_frozen + resident * self._share), streamed

    def peaks(self, step: StepEstimate, streamed_blocks: int) -> list[Moment]:
        """The moments with the most bytes and with the most activations. Allowances can make either the highest."""
        streamed, moments, on_host, on_device = self._streamed_blocks(streamed_blocks), [], 0, 0.0
        for height, block in step.peaks:
            moments.append(Moment(int(height - on_host), max(int(height - on_host - on_device), 0)))
            if block and block in streamed:
                on_host += self.probes.block_sizes.trained[block]
            elif block:
                on_device += self.probes.block_sizes.trained[block] * self._share
        return [max(moments, key=attrgetter("nbytes")), max(moments, key=attrgetter("activation_bytes"))]

    def step(self, settings: Settings) -> StepEstimate:
        work, blocks = self._work, self.probes.block_sizes.blocks
        rows = min(settings.micro_batch, work.rows)
        passes = 2 if work.recipe.method == "full" and work.accumulates(rows) else 1
        chosen = choose.checkpointed(blocks, settings.checkpointing)
        kinds = {True: (ALL_BLOCKS, settings.keep_attention, settings.offload_activations), False: (0, False, False)}
        probed = {kind: self._segments(rows, passes, *kinds[kind]) for kind in {b.name in chosen for b in blocks}}
        outside = next(iter(probed.values()))[0]
        timeline, piling_up = [outside["start"]], {}
        for index in range(passes):
            for direction, order in (("forward", blocks), ("backward", blocks[::-1])):
                for block in order:
                    name = f"{index} {direction} {self.probes.alike[block.name]}"
                    segment = probed[block.name in chosen][0].get(name, Segment())
                    if block.name in self._without_backward:
                        segment = Segment(0, segment.peak, 0, segment.cost) if direction == "forward" else Segment()
                    if self._gradients_pile_up and (index, direction) == (0, "backward"):
                        piling_up[len(timeline)] = block.name
                    timeline.append(segment)
        live, peaks = 0.0, []
        for position, segment in enumerate((*timeline, outside["update"])):
            peaks.append((live + segment.peak, piling_up.get(position)))
            live += segment.change
        one_pass = sum((segment.cost for segment in timeline), Cost()) * (1 / passes)
        # A short last pass does only its rows' arithmetic, but launches as many kernels.
        stepped = one_pass * (work.rows / rows) + Cost(
            operators=one_pass.operators * (work.passes(rows) - work.rows / rows)
        )
        return StepEstimate(
            tuple(peaks) if piling_up else ((max(height for height, _ in peaks), None),),
            max(convolution for _, convolution in probed.values()),
            int(sum(segment.host_change for segment in timeline)),
            stepped + outside["update"].cost * self._depth,
        )

    def _segments_at(
        self, rows: int, passes: int, checkpointing: int, keep_attention: bool, offload_activations: bool
    ) -> tuple[dict[str, Segment], int]:
        """Sizes are linear in the rows, so probes with one and two serve every micro-batch."""
        how = {
            "checkpointing": checkpointing,
            "keep_attention": keep_attention,
            "offload_activations": offload_activations,
        }
        one = self.probes.step(1, passes, **how)
        if rows == 1:
            return one.segments, one.convolution_bytes
        two = self.probes.step(2, passes, **how)
        segments = {name: segment.toward(two.segments[name], rows - 1) for name, segment in one.segments.items()}
        return segments, max(one.convolution_bytes, two.convolution_bytes * rows // 2)
