"""The full model's training step under any settings, pieced together from probes without a further trace."""

from dataclasses import dataclass
from functools import cache

from trainer.memory import blocks as choose
from trainer.memory.settings import Settings
from trainer.preflight.trace.probes import ALL_BLOCKS, Probes, Segment
from trainer.preflight.trace.usage import Cost
from trainer.preflight.workload import Workload


@dataclass(frozen=True)
class StepEstimate:
    peak: int
    """Above what is loaded."""
    gradient_bytes: int
    """The part of `peak` that is gradients, at most."""
    convolution_bytes: int
    host_bytes: int
    cost: Cost
    """Of the whole optimizer step."""


class Estimator:
    def __init__(self, work: Workload, probes: Probes) -> None:
        self._work, self.probes = work, probes
        block_sizes, shallow, loaded = probes.block_sizes, probes.shallow_sizes, probes.loaded
        self._share = 1 / work.processes if probes.settings.shard else 1.0
        trained, shallow_trained = sum(block_sizes.trained.values()), sum(shallow.trained.values())
        self._depth = trained / max(shallow_trained, 1)
        self.state_per_byte = state_per_byte(work, probes.settings)
        self._gradients = trained if work.recipe.method == "full" and not probes.settings.step_in_backward else 0
        trained_share = self._share if work.recipe.method == "full" else 1.0
        shallow_frozen = shallow.frozen_bytes(0, probes.settings.precompute_modulation)[0]
        deeper = (trained - shallow_trained) * self.state_per_byte * trained_share
        self._besides_frozen = loaded.tensor_bytes - shallow_frozen * self._share + deeper
        self.trained_bytes = trained
        first = next((i for i, block in enumerate(block_sizes.blocks) if block_sizes.trained[block.name]), 0)
        reached_from_below = work.recipe.train.text_encoder or block_sizes.trained[""]
        self._without_backward = {block.name for block in block_sizes.blocks[: 0 if reached_from_below else first]}
        self._segments = cache(self._segments_at)
        self.loaded = cache(self._loaded)

    def _loaded(self, streamed_blocks: int, precomputed: bool) -> tuple[int, int]:
        """Bytes on the device, and streamed."""
        resident, streamed = self.probes.block_sizes.frozen_bytes(streamed_blocks, precomputed)
        return int(self._besides_frozen + resident * self._share), streamed

    def step(self, settings: Settings) -> StepEstimate:
        work, blocks = self._work, self.probes.block_sizes.blocks
        rows = min(settings.micro_batch, work.rows)
        passes = 2 if work.recipe.method == "full" and work.accumulates(rows) else 1
        chosen = choose.checkpointed(blocks, settings.checkpointing)
        kinds = {True: (ALL_BLOCKS, settings.keep_attention, settings.offload_activations), False: (0, False, False)}
        probed = {kind: self._segments(rows, passes, *kinds[kind]) for kind in {b.name in chosen for b in blocks}}
        outside = next(iter(probed.values()))[0]
        timeline = [outside["start"]]
        for index in range(passes):
            for direction, order in (("forward", blocks), ("backward", blocks[::-1])):
                for block in order:
                    name = f"{index} {direction} {self.probes.alike[block.name]}"
                    segment = probed[block.name in chosen][0].get(name, Segment())
                    if block.name in self._without_backward:
                        segment = Segment(0, segment.peak, 0, segment.cost) if direction == "forward" else Segment()
                    timeline.append(segment)
        live = peak = 0.0
        for segment in (*timeline, outside["update"]):
            peak, live = max(peak, live + segment.peak), live + segment.change
        one_pass = sum((segment.cost for segment in timeline), Cost()) * (1 / passes)
        # A short last pass does only its rows' arithmetic, but launches as many kernels.
        stepped = one_pass * (work.rows / rows) + Cost(
            operators=one_pass.operators * (work.passes(rows) - work.rows / rows)
        )
        return StepEstimate(
            int(peak),
            int(self._gradients * self._share),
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


def state_per_byte(work: Workload, settings: Settings) -> float:
    """What is held for each byte of trained weight between steps, that byte included."""
    recipe = work.recipe
    size = 2 if recipe.method == "full" and settings.master_weights == "bf16" else 4
    state = {"adamw": 8, "adamw8bit": 2 + 8 / 256, "prodigy": 16}[recipe.optimizer.name]
    return 1 + state / size + (recipe.method == "lora") + bool(recipe.train.ema)
