"""Each phase's traced usage under given settings."""

from collections.abc import Sequence
from dataclasses import replace

from trainer.data.buckets import Bucket
from trainer.devices.backend import Backend
from trainer.engine.build import Changes
from trainer.engine.sampling import Sampling
from trainer.families.parts.text_encoder import TextEncoder, TextOptions
from trainer.memory.settings import Settings
from trainer.preflight.trace.block_sizes import BlockSizes, measure_blocks
from trainer.preflight.trace.memo import traced
from trainer.preflight.trace.stage import Stage
from trainer.preflight.trace.tracer import TracedTransport
from trainer.preflight.trace.usage import Cost, Usage
from trainer.preflight.workload import ModelShape, Workload

Cards = dict[str, int | None]
"""Each block's card, or None if it is streamed through the first."""


class Traces:
    """With `adapted=False`, a phase runs on the base model, without the workload's starting adapter."""

    def __init__(self, work: Workload, backend: Backend) -> None:
        self.work, self.backend = work, backend

    def block_sizes(self, settings: Settings, training: bool = True) -> BlockSizes:
        changes = self.work.for_tracing.changes if training else Changes(start=self.work.start)
        return traced(BlockSizes, _block_sizes, settings, self._shape(adapted=False), self.backend, changes)

    def encode_text(self, settings: Settings, encoders: Sequence[TextEncoder], adapted: bool = True) -> Usage:
        total, shape, options = Usage(), self._shape(adapted), self.work.text_options
        for encoder in encoders:
            total = total.then(traced(Usage, _encode_text, settings, shape, self.backend, encoder, options))
        return total

    def encode_images(self, settings: Settings, bucket: Bucket | None = None) -> Usage:
        bucket = bucket or self.work.largest_encoded
        return traced(Usage, _encode_images, settings, self._shape(adapted=False), self.backend, bucket)

    def decode(self, settings: Settings, sampling: Sampling, for_training: bool) -> Usage:
        size = Sampling(sampling.width, sampling.height, 1, 0.0)
        return traced(Usage, _decode, settings, self._shape(adapted=False), self.backend, size, for_training)

    def denoise(
        self,
        settings: Settings,
        sampling: Sampling,
        cards: Cards | None = None,
        adapted: bool = True,
        references: tuple[Bucket, ...] = (),
    ) -> Usage:
        """By itself, with nothing trained."""
        arguments = self._shape(adapted), self.backend, replace(sampling, steps=1), self.work.text_options, cards
        return traced(Usage, _denoise, settings, *arguments, references)

    def training(self, settings: Settings) -> dict[str, Usage]:
        """The phases that hold the trainee, at full depth."""
        return traced(dict[str, Usage], _training, settings, self.work.for_tracing, self.backend)

    def _shape(self, adapted: bool) -> ModelShape:
        return self.work.shape if adapted else replace(self.work.shape, adapter={})


def _block_sizes(settings: Settings, shape: ModelShape, backend: Backend, changes: Changes) -> BlockSizes:
    return measure_blocks(Stage(shape, backend).model, changes, settings)


def _encode_text(
    settings: Settings, shape: ModelShape, backend: Backend, encoder: TextEncoder, options: TextOptions
) -> Usage:
    stage = _stage_for_one_network(shape, backend)
    with stage.phase():
        stage.dry_run(settings).encode_text(encoder, options, shape.adapter)
    return stage.usage()


def _encode_images(settings: Settings, shape: ModelShape, backend: Backend, bucket: Bucket) -> Usage:
    stage = _stage_for_one_network(shape, backend)
    with stage.phase():
        stage.dry_run(settings).encode_images(bucket)
    return stage.usage()


def _decode(settings: Settings, shape: ModelShape, backend: Backend, sampling: Sampling, for_training: bool) -> Usage:
    stage = _stage_for_one_network(shape, backend)
    with stage.phase():
        stage.dry_run(settings).decode(sampling, for_training)
    return stage.usage()


def _denoise(
    settings: Settings,
    shape: ModelShape,
    backend: Backend,
    sampling: Sampling,
    options: TextOptions,
    cards: Cards | None,
    references: tuple[Bucket, ...],
) -> Usage:
    stage = Stage(shape, backend)
    dry_run, places = stage.dry_run(settings), None
    if cards:
        transports = {index: TracedTransport(stage.tracer, f"card {index}") for index in set(cards.values()) if index}
        places = {name: (transports | {0: stage.transport, None: None})[index] for name, index in cards.items()}
    with stage.phase():
        networks = dry_run.load_for_sampling(shape.adapter, places)
        stage.tracer.label(networks.placed.module.parameters(), "weights")
    loading = replace(stage.usage(), cost=Cost())
    with stage.phase():
        dry_run.denoise(networks, sampling, options, references)
    return stage.usage().then(loading)


def _training(settings: Settings, work: Workload, backend: Backend) -> dict[str, Usage]:
    stage = Stage(work.shape, backend)
    training = stage.load(work, settings)
    usages = {"load": stage.usage()}
    for name, run in (("train", training.train), ("sample", training.sample), ("save", training.save)):
        if name != "sample" or work.sample_count:
            with stage.phase():
                run()
            usages[name] = stage.usage()
    return usages


def _stage_for_one_network(shape: ModelShape, backend: Backend) -> Stage:
    stage = Stage(shape, backend)
    stage.tracer.labels_loaded = True
    return stage
