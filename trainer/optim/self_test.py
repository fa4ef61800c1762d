"""Finding out early that bitsandbytes does not work."""

import torch

from trainer.devices.transport import Transport
from trainer.memory.quantisation import bitsandbytes_functions, broken_bitsandbytes
from trainer.optim.updater import Updater
from trainer.recipe.schema import Optimizer


def check_bitsandbytes(transport: Transport) -> None:
    """It imports without its native library, and fails only at the first kernel."""
    bitsandbytes_functions()
    weight = torch.nn.Parameter(transport.empty([64, 64], torch.float32).zero_())
    weight.grad = torch.ones_like(weight)
    try:
        Updater({"probe": weight}, Optimizer(lr=1e-3), transport).step(1.0, norm=1.0)
        if not bool((weight < 0).all()):
            raise RuntimeError("its 8-bit update gave a wrong result")
    except (RuntimeError, OSError, AttributeError) as error:
        raise broken_bitsandbytes(error) from None
