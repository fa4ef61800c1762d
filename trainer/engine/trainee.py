"""Everything that is loaded for training, and the training step."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from trainer.engine.build import Changes, load_denoiser, load_encoder
from trainer.engine.defaults import text_options
from trainer.engine.networks import Networks
from trainer.engine.rows import stack
from trainer.engine.vae import Vae
from trainer.families.text import Fields
from trainer.lora.adapter import Adapter
from trainer.lora.attach import current_updates, set_dropout
from trainer.memory.graphs import CudaCapture, Graphs
from trainer.memory.settings import Settings
from trainer.memory.sharding import whole
from trainer.memory.transport import Transport
from trainer.models.model import Model
from trainer.optim.updater import Updater
from trainer.recipe.schema import Recipe
from trainer.weights import LazyTensor


class Trainee:
    def __init__(
        self, model: Model, recipe: Recipe, settings: Settings, transport: Transport, start: Adapter | None = None
    ) -> None:
        family, changes = model.family, Changes.of(recipe, start)
        live = [encoder for encoder in family.encoders if changes.trains(encoder) or not settings.cache_text]
        self.networks = Networks(
            family,
            transport,
            settings.dtype,
            *load_denoiser(model, changes, settings, transport),
            encoders={encoder: load_encoder(model, encoder, changes, settings, transport) for encoder in live},
            text_options=text_options(recipe.data),
            casts_weights=recipe.method == "full" and settings.master_weights != settings.precision,
        )
        self.vae = None if settings.cache_latents else Vae.for_training(model, "encoder", settings, transport)
        trained = {
            f"{component}.{name}": parameter
            for component, module in self.networks.modules()
            for name, parameter in module.named_parameters()
            if parameter.requires_grad
        }
        self.updater = Updater(
            trained, recipe.optimizer, transport, pack=recipe.method == "lora", ema=recipe.train.ema, seed=recipe.seed
        )
        self.start = changes.start
        self._guidance, self._has_dropout = recipe.train.guidance, recipe.lora.dropout > 0
        self.set_training(True)
        self.run_pass: Callable[[Fields], Tensor] = self._forward_and_backward
        if settings.cuda_graphs:
            self.run_pass = Graphs(self._forward_and_backward, self.networks.placed.module, CudaCapture())

    def loss(self, rows: Sequence[Fields]) -> Tensor:
        """The weighted sum of the rows' losses. The rows share a bucket."""
        return self._loss(self._stack(rows))

    def accumulate(self, passes: Sequence[Sequence[Fields]], loss_scale: float = 1.0) -> Tensor:
        """Adds the passes' gradients to those held, and returns their loss."""
        total = self.networks.transport.empty([], torch.float32).zero_()
        for rows in passes:
            total += self.run_pass(self._stack(rows) | {"loss_scale": torch.full_like(total, loss_scale)})
        return total

    def _loss(self, batch: Fields) -> Tensor:
        networks = self.networks
        mean, deviation = batch["latent"].unbind(1)
        latent = mean + deviation * batch["latent_draw"]
        signal, noise = batch["signal_level"].view(-1, 1, 1, 1), batch["noise_level"].view(-1, 1, 1, 1)
        noisy = signal * latent + noise * batch["noise"]
        prediction = networks.predict(noisy, batch["time"], networks.with_text(batch), self._guidance)
        target = networks.family.objective_type.target(latent, batch["noise"], signal, noise)
        error = (prediction.float() - target).square()
        if "mask" in batch:
            error = error * batch["mask"]
        return (error.mean((1, 2, 3)) * batch["weight"]).sum()

    def _forward_and_backward(self, batch: Fields) -> Tensor:
        loss = self._loss(batch)
        loss.backward(batch["loss_scale"])
        return loss.detach()

    def set_training(self, training: bool) -> None:
        for _, module in self.networks.modules() if self._has_dropout else ():
            set_dropout(module, training and any(parameter.requires_grad for parameter in module.parameters()))

    def adapter(self) -> Adapter:
        """A copy on the host. What the starting LoRA did to encoders that are not trained stays in it."""
        transport, trained = self.networks.transport, {name.split(".")[0] for name in self.updater.parameters}
        with self.updater.averaged():
            updates = {
                name: current_updates(module, transport) for name, module in self.networks.modules() if name in trained
            }
        return self.start | updates

    def state(self) -> dict[str, Tensor]:
        """Everything that training changes, in place, by name."""
        return {**self.updater.parameters, **self.updater.named_state()}

    def lazy_state(self) -> dict[str, LazyTensor]:
        """Each tensor comes to the host when it is read. If they are sharded, all processes must read together."""

        def read(tensor: Tensor) -> Tensor:
            return self.networks.transport.to_host(whole(tensor))

        return {name: LazyTensor(tuple(t.shape), t.dtype, partial(read, t)) for name, t in self.state().items()}

    def _stack(self, rows: Sequence[Fields]) -> Fields:
        return stack([self._with_latent(row) for row in rows], self.networks.transport)

    def _with_latent(self, row: Fields) -> Fields:
        if self.vae is None:
            return row
        rest = {key: value for key, value in row.items() if key != "pixels"}
        return {**rest, "latent": self.vae.encode(row["pixels"][None])[0]}
