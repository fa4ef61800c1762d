"""Each phase's traced usage under given settings."""

from collections.abc import Callable
from dataclasses import replace

from trainer.engine.build import Changes
from trainer.engine.networks import Networks
from trainer.engine.sampling import Sampling
from trainer.families.text import TextEncoder
from trainer.memory.settings import Settings
from trainer.preflight.census import Census, take_census
from trainer.preflight.memo import remembered
from trainer.preflight.rehearsal import Rehearsal
from trainer.preflight.stage import Stage, weightless_model
from trainer.preflight.tracer import TracedTransport
from trainer.preflight.usage import Usage
from trainer.preflight.workload import Workload

_NUMERICS = ("precision", "compact_weights")
_DENOISER = (*_NUMERICS, "quantize", "precompute_modulation", "streamed_blocks", "stream_from", "sample_batch")


def only(settings: Settings, *keys: str) -> Settings:
    """Drops what a phase does not read, so that plans can share its trace."""
    return Settings(**{key: getattr(settings, key) for key in keys})


class Traces:
    def __init__(self, work: Workload, cuda: bool) -> None:
        self.work, self.cuda = work, cuda

    def census(self, settings: Settings, training: bool = True) -> Census:
        settings = only(settings, *_NUMERICS, "quantize", "master_weights")
        changes = self.work.changes if training else Changes(start=self.work.start)

        def count() -> Census:
            model = weightless_model(self.work, Stage(self.work, settings, self.cuda).transport)
            return take_census(model, changes, settings)

        return remembered(Census, self.key("census", settings, training), count)

    def encode_text(self, settings: Settings, encoders: list[TextEncoder]) -> Usage:
        settings, total = only(settings, *_NUMERICS, "stream_text_encoder", "text_batch"), Usage()
        for encoder in encoders:
            usage = self._phase(encoder.name, settings, lambda rehearsal, e=encoder: rehearsal.encode_text(e))  # type: ignore[misc]
            total = total.then(usage)
        return total

    def encode_images(self, settings: Settings) -> Usage:
        settings = only(settings, "precision", "encode_batch", "vae_on_cpu", "vae_tiling")
        return self._phase(("encode_images", self.work.bucket), settings, Rehearsal.encode_images)

    def decode(self, settings: Settings, sampling: Sampling, for_training: bool) -> Usage:
        settings = only(settings, "precision", *(("vae_on_cpu", "vae_tiling") if for_training else ("tile_samples",)))
        return self._phase(("decode", sampling, for_training), settings, lambda r: r.decode(sampling, for_training))

    def denoise(self, settings: Settings, sampling: Sampling, cards: dict[str, int | None] | None = None) -> Usage:
        """By itself, with nothing trained. `cards` gives each block's card, or None to stream it."""
        settings = only(settings, *_DENOISER)

        def trace() -> Usage:
            stage = Stage(self.work, settings, self.cuda)
            used = {index for index in (cards or {}).values() if index}
            transports = {0: stage.transport, **{i: TracedTransport(stage.tracer, f"card {i}") for i in used}}
            places = {name: None if index is None else transports[index] for name, index in (cards or {}).items()}
            with stage.phase() as rehearsal:
                networks: Networks = rehearsal.load_for_generation(places or None)  # type: ignore[arg-type]
                stage.tracer.label(networks.placed.module.parameters(), "weights")
            loading = replace(stage.usage(), work=Usage().work)
            with stage.phase() as rehearsal:
                rehearsal.denoise(networks, sampling)
            return stage.usage().then(loading)

        return remembered(Usage, self.key("denoise", settings, sampling, cards), trace)

    def training(self, settings: Settings) -> dict[str, Usage]:
        """The phases that hold the trainee, at full depth."""

        def trace() -> dict[str, Usage]:
            stage = Stage(self.work, settings, self.cuda)
            trainee = stage.load()
            phases = {"load": stage.usage()}
            with stage.phase() as rehearsal:
                rehearsal.backward(trainee, rehearsal.passes(trainee, rehearsal.telling_passes()))
                stage.update(rehearsal, trainee)
            phases["train"] = stage.usage()
            if self.work.sample_count:
                with stage.phase() as rehearsal:
                    rehearsal.sample(trainee)
                phases["sample"] = stage.usage()
            with stage.phase() as rehearsal:
                rehearsal.save(trainee)
            return {**phases, "save": stage.usage()}

        key = self.key("training", settings.but(encode_batch=1, text_batch=1, compile=False))
        return remembered(dict[str, Usage], key, trace)

    def key(self, *parts: object) -> object:
        return self.work.identity, self.cuda, parts

    def _phase(self, name: object, settings: Settings, run: Callable[[Rehearsal], object]) -> Usage:
        key = self.work.model_identity, self.cuda, name, settings
        return remembered(Usage, key, lambda: Stage(self.work, settings, self.cuda).trace(run))
