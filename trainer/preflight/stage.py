"""A rehearsal on fake tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import nn

from trainer.engine.trainee import Trainee
from trainer.memory.quantisation import check_bitsandbytes_imports
from trainer.memory.settings import Settings
from trainer.models.model import Model
from trainer.models.synthetic import generated_model
from trainer.optim.adam import dynamic_codes
from trainer.preflight.rehearsal import Rehearsal
from trainer.preflight.tracer import DEVICE, TracedTransport, Tracer
from trainer.preflight.usage import Usage
from trainer.preflight.workload import Workload


def weightless_model(work: Workload, transport: TracedTransport) -> Model:
    dtypes = work.stored_dtypes
    return generated_model(
        work.family, dtypes.__getitem__, lambda part, _, shape: transport.mapped(shape, dtypes[part])
    )


class Stage:
    def __init__(self, work: Workload, settings: Settings, cuda: bool) -> None:
        self.work, self.tracer = work, Tracer(cuda)
        self.transport = TracedTransport(self.tracer, DEVICE)
        self._model = weightless_model(work, self.transport)
        self._sharding = settings.shard
        self._gathered = 0
        self.settings = settings
        check_bitsandbytes_imports()
        # These run real tensor code when first used.
        import diffusers.models.autoencoders  # noqa: F401
        import peft  # noqa: F401

        if work.recipe.optimizer.name == "adamw8bit":
            dynamic_codes()

    @contextmanager
    def phase(self) -> Iterator[Rehearsal]:
        """A compiled block saves no more than an eager one, and sharding is applied to the counts."""
        with self.tracer.tracing():
            self.tracer.begin()
            yield Rehearsal(
                self.work, self.settings.but(compile=False, cuda_graphs=False, shard=False), self._model, self.transport
            )

    def trace(self, run: Callable[[Rehearsal], object]) -> Usage:
        """For a phase that loads a model, and frees it."""
        self.tracer.labels_loaded = True
        with self.phase() as rehearsal:
            run(rehearsal)
        return self.usage()

    def usage(self) -> Usage:
        usage = self.tracer.usage()
        if not self._gathered:
            return usage
        parts = {**usage.parts, "gathered blocks": self._gathered}
        return replace(usage, tensor_bytes=usage.tensor_bytes + self._gathered, parts=parts)

    def load(self) -> Trainee:
        with self.phase() as rehearsal:
            trainee = rehearsal.load()
            self._label(trainee)
        if self._sharding:
            self.tracer.begin()
        return trainee

    def update(self, rehearsal: Rehearsal, trainee: Trainee) -> None:
        """Prodigy reads values. Any will do, since they decide no size."""
        self.tracer.invents_values = self.work.recipe.optimizer.name == "prodigy"
        rehearsal.update(trainee)
        self.tracer.invents_values = False

    def _label(self, trainee: Trainee) -> None:
        tracer, placed, is_full = self.tracer, trainee.networks.placed, self.work.recipe.method == "full"
        blocks = [placed.module.get_submodule(name) for name in placed.runners] if self._sharding else []
        by_block = [[p for p in block.parameters() if is_full or not p.requires_grad] for block in blocks]
        sharded = {parameter for parameters in by_block for parameter in parameters}
        # The running block, the next one twice while it is gathered; in full, gradients and their reduction too.
        self._gathered = (5 if is_full else 3) * max((sum(p.nbytes for p in each) for each in by_block), default=0)

        def share(parameter: nn.Parameter) -> float:
            return 1 / self.work.processes if parameter in sharded else 1.0

        def label_gradient(parameter: nn.Parameter) -> None:
            tracer.label([] if parameter.grad is None else [parameter.grad], "gradients", share(parameter))

        modules = [module for _, module in trainee.networks.modules()] + ([trainee.vae.module] if trainee.vae else [])
        for parameter in (parameter for module in modules for parameter in module.parameters()):
            tracer.label([parameter], "weights", share(parameter))
        for slab in trainee.updater.slabs:
            tracer.label(slab.state.values(), "optimizer", share(slab.first))
            label_gradient(slab.first)
            if not slab.packed:
                slab.first.register_post_accumulate_grad_hook(label_gradient)
