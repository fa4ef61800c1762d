"""Checking a run's first streamed pass against plain synchronous copies."""

from collections.abc import Sequence

from torch import Tensor

from trainer.engine.trainee import Trainee
from trainer.families.text import Fields
from trainer.memory.checkpointing import seed_dropout
from trainer.terminal import warn

# Attention's backward adds in no fixed order on a GPU, so equal passes differ by rounding.
_TOLERANCE = 0.05


def check_streaming(trainee: Trainee, rows: Sequence[Fields]) -> None:
    streamer, transport = trainee.networks.placed.streamer, trainee.networks.transport
    if streamer is None or transport.synchronous:
        return

    def gradients(synchronous: bool) -> list[Tensor]:
        streamer.forget()
        transport.synchronous = synchronous
        seed_dropout(transport.device, 0)
        loss = trainee.accumulate([rows])
        found = [loss, *(slab.gradient for slab in trainee.updater.slabs)]
        copies = [transport.to_host(tensor) for tensor in found if tensor is not None]
        trainee.updater.clear_gradients()
        return copies

    try:
        pairs = list(zip(gradients(synchronous=True), gradients(synchronous=False), strict=True))
    finally:  # the run outlives running out of memory here
        transport.synchronous = False
    is_judgeable = all(plain.isfinite().all() for plain, _ in pairs)
    if is_judgeable and not all((plain - ahead).norm() <= _TOLERANCE * plain.norm() for plain, ahead in pairs):
        streamer.forget()
        transport.synchronous = True
        warn("Blocks copied ahead gave another result than plain copies. Going on with plain copies, which is slower.")
