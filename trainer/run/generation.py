"""Drawing pictures in three stages, with only one stage's models in memory at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.engine.build import Changes, load_denoiser
from trainer.engine.networks import Networks
from trainer.engine.sampling import Sampling
from trainer.engine.vae import Vae
from trainer.families.text import TextOptions
from trainer.lora.adapter import Adapter
from trainer.memory.settings import Settings
from trainer.memory.transport import Transport
from trainer.models.model import Model
from trainer.run.cache import TensorCache
from trainer.run.device import release
from trainer.run.pictures import Picture, denoised, save_decoded
from trainer.run.texts import Texts, adapter_fingerprint
from trainer.run.world import World
from trainer.seeds import digest
from trainer.terminal import progress
from trainer.weights import fingerprint


@dataclass(frozen=True)
class Generation:
    model: Model
    sampling: Sampling
    options: TextOptions
    settings: Settings
    transport: Transport
    cache_folder: Path
    adapter: Adapter = field(default_factory=dict)
    for_training: bool = False
    block_places: Mapping[str, Transport | None] | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Stored in each picture, beside its prompt, seed and sampling."""

    def draw(self, title: str, pictures: Sequence[Picture], world: World) -> None:
        """Latents wait on disk between the stages, so a stopped job loses at most one batch."""
        family = self.model.family
        texts = Texts(self.model, self.options, self.settings, self.cache_folder, self.adapter)
        negative = self.sampling.encoded_negative(family)
        prompts = [picture.prompt for picture in pictures] + ([] if negative is None else [negative])
        texts.encode(family.encoders, prompts, self.transport, world, verify=True)
        world.together(lambda: self._denoise_and_decode(title, world.share(pictures), texts))
        release(self.transport.device)

    def identity(self) -> str:
        """Of all but the prompt and the seed that decides a picture."""
        weights = [fingerprint(self.model.weights(name)) for name in self.model.family.components]
        return digest(
            weights,
            self.model.family.configs["scheduler"],
            adapter_fingerprint(self.adapter),
            self.sampling,
            self.options,
        )

    def _denoise_and_decode(self, title: str, pictures: list[Picture], texts: Texts) -> None:
        if not pictures:
            return
        waiting, identity = TensorCache(self.cache_folder, "undecoded"), self.identity()
        keys = {each: digest(identity, self.settings.precision, self.settings.quantize, each) for each in pictures}
        waiting.remove_damaged(keys.values())
        missing = set(waiting.missing(keys.values()))
        self._denoise(title, {picture: key for picture, key in keys.items() if key in missing}, texts, waiting)
        release(self.transport.device)
        if self.for_training:
            vae = Vae.for_training(self.model, "decoder", self.settings, self.transport)
        else:
            vae = Vae.for_samples(self.model, self.settings, self.transport)
        with progress("Decoding", len(pictures)) as advance:
            for picture, key in keys.items():
                save_decoded(
                    vae, waiting.read(key)["latent"], picture.path, {**picture.facts(self.sampling), **self.facts}
                )
                waiting.remove(key)
                advance()

    def _denoise(self, title: str, keys: dict[Picture, str], texts: Texts, waiting: TensorCache) -> None:
        if keys:
            loaded = load_denoiser(
                self.model, Changes(start=self.adapter), self.settings, self.transport, self.block_places
            )
            networks = Networks(self.model.family, self.transport, self.settings.dtype, *loaded)
            for picture, latent in denoised(
                title, networks, texts, list(keys), self.sampling, self.settings.sample_batch
            ):
                waiting.write(keys[picture], {"latent": latent})
