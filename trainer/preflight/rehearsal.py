"""Each phase's calls to the engine, on blank data. They run on fake tensors to predict, and on real ones to measure."""

import torch

from trainer.engine import sampling as sampler
from trainer.engine.build import Changes, encoder_dtype, load_denoiser, load_encoder
from trainer.engine.defaults import text_options
from trainer.engine.networks import Networks
from trainer.engine.sampling import Sampling
from trainer.engine.text import encode_captions
from trainer.engine.trainee import Trainee
from trainer.engine.vae import Vae
from trainer.families.text import Fields, TextEncoder
from trainer.memory.settings import Settings
from trainer.memory.transport import Transport
from trainer.models.model import Model
from trainer.preflight.workload import Workload


class Rehearsal:
    def __init__(self, work: Workload, settings: Settings, model: Model, transport: Transport) -> None:
        self.work, self.settings, self.model, self.transport = work, settings, model, transport
        self._options = text_options(work.recipe.data)

    def encode_text(self, encoder: TextEncoder) -> None:
        module = load_encoder(self.model, encoder, Changes(start=self.work.start), self.settings, self.transport)
        ids = self.text([encoder])[f"{encoder.name}.ids"]
        encode_captions(encoder, module, [ids] * self.settings.text_batch, self._options, self.transport)

    def encode_images(self) -> None:
        vae = Vae.for_training(self.model, "encoder", self.settings, self.transport)
        shape = [self.settings.encode_batch, self.work.bucket.height, self.work.bucket.width, 3]
        self.transport.to_host(vae.encode(self.transport.host_empty(shape, torch.uint8)))

    def load_for_generation(self, block_places: dict[str, Transport | None] | None = None) -> Networks:
        loaded = load_denoiser(self.model, Changes(start=self.work.start), self.settings, self.transport, block_places)
        return Networks(self.model.family, self.transport, self.settings.dtype, *loaded)

    def denoise(self, networks: Networks, sampling: Sampling) -> None:
        """One step. The latents held beside it stand for a multistep scheduler's history."""
        family, rows = self.model.family, self.settings.sample_batch
        prompts = [self.text(list(networks.encoders))] * rows
        negative = None if sampling.encoded_negative(family) is None else prompts[0]
        shape = [rows, *family.latent_shape(sampling.width, sampling.height)]
        latents = [self.transport.empty(shape, networks.dtype).normal_() for _ in range(6)]
        batch = sampler.condition(networks, prompts, negative, sampling)
        time = self._filled([], 0.5)
        looked_up = next(sampler.modulations(networks, prompts, [time], sampling.guidance))
        sampler.guided_prediction(networks, latents[0], time, batch | looked_up, sampling)

    def decode(self, sampling: Sampling, for_training: bool) -> None:
        if for_training:
            vae = Vae.for_training(self.model, "decoder", self.settings, self.transport)
        else:
            vae = Vae.for_samples(self.model, self.settings, self.transport)
        shape = [1, *self.model.family.latent_shape(sampling.width, sampling.height)]
        self.transport.to_host(vae.decode(self._filled(shape, 0.0)))

    def load(self) -> Trainee:
        return Trainee(self.model, self.work.recipe, self.settings, self.transport, self.work.start)

    def passes(self, trainee: Trainee, count: int) -> list[list[Fields]]:
        row = self.row(list(trainee.networks.encoders))
        if trainee.networks.modulation:
            row["modulation"] = trainee.networks.modulation_table([row], self.work.recipe.train.guidance)[0]
        return [[row] * min(self.settings.micro_batch, self.work.rows)] * count

    def telling_passes(self) -> int:
        """The fewest passes that reach the peak. A LoRA's gradients exist from the start; others' after a pass."""
        return 2 if self.work.recipe.method == "full" and self.work.accumulates(self.settings.micro_batch) else 1

    def backward(self, trainee: Trainee, passes: list[list[Fields]]) -> None:
        if self.settings.step_in_backward:
            with trainee.updater.stepping_in_backward(1.0):
                trainee.accumulate(passes)
        else:
            trainee.accumulate(passes)

    def update(self, trainee: Trainee) -> None:
        if not self.settings.step_in_backward:
            trainee.updater.squared_norm(trainee.updater.slabs)
            trainee.updater.step(1.0, norm=2.0)

    def sample(self, trainee: Trainee) -> None:
        with trainee.updater.averaged():
            self.denoise(trainee.networks, self.work.samples)
            self.decode(self.work.samples, for_training=False)

    def save(self, trainee: Trainee) -> None:
        """A LoRA's state is copied whole, to be written in the background. Any other goes tensor by tensor."""
        state = [tensor for slab in trainee.updater.slabs for tensor in (slab.values, *slab.state.values())]
        if self.work.recipe.method == "lora":
            # The weights go twice more: as the adapter, and as kohya's fused layers.
            state += [slab.values for slab in trainee.updater.slabs] * 2
        else:
            state = [max(state, key=lambda tensor: tensor.nbytes)]
        with trainee.updater.averaged():
            list(map(self.transport.to_host, state))

    def row(self, live: list[TextEncoder]) -> Fields:
        bucket = self.work.bucket
        shape = self.model.family.latent_shape(bucket.width, bucket.height)
        row = self.text(live) | {
            key: self._filled([], 0.5) for key in ("time", "signal_level", "noise_level", "weight")
        }
        row |= {"latent_draw": self._random(shape), "noise": self._random(shape), "size_ids": self._filled([6], 0.0)}
        if self.settings.cache_latents:
            row["latent"] = self._random((2, *shape))
        else:
            row["pixels"] = self.transport.host_empty([bucket.height, bucket.width, 3], torch.uint8)
        if self.work.recipe.data.masked_loss:
            row["mask"] = self._filled([1, *shape[1:]], 1.0)
        return row

    def text(self, live: list[TextEncoder]) -> Fields:
        family = self.model.family
        fields: Fields = {}
        for encoder in family.encoders:
            config, dtype = family.configs[encoder.name], encoder_dtype(family, encoder, self.settings)
            if encoder in live:
                own = {"ids": self.transport.host_empty([encoder.length(config, self._options)], torch.int64)}
            else:
                own = {
                    key: self._random(shape, dtype)
                    for key, shape in encoder.output_shapes(config, self._options).items()
                }
            fields |= encoder.qualified(own)
        return fields

    def _filled(self, shape: list[int], value: float) -> torch.Tensor:
        return self.transport.host_empty(shape, torch.float32).fill_(value)

    def _random(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return self.transport.host_empty(shape, dtype).normal_()
