"""AdamW on part of a slab, through torch's fused kernel or bitsandbytes' 8-bit one."""

from functools import cache

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from trainer.memory.quantisation import bitsandbytes_functions
from trainer.memory.transport import Transport
from trainer.optim.slabs import STATE_BLOCK, Slab, blocks_in
from trainer.recipe.schema import Optimizer


class Adam:
    def __init__(self, options: Optimizer, slabs: list[Slab], transport: Transport) -> None:
        self._options = options
        for slab in slabs:
            count, is_8bit = len(slab.values), options.name == "adamw8bit" and not slab.is_small
            for key in ("mean", "square"):
                slab.state[key] = transport.empty([count], torch.uint8 if is_8bit else torch.float32).zero_()
                if is_8bit:
                    slab.state[f"{key}_scales"] = transport.empty([blocks_in(count)], torch.float32).zero_()
        if options.name == "adamw8bit":
            self._kernels = bitsandbytes_functions()
            self._codes = [transport.to_device(code) for code in dynamic_codes()]

    def update(self, slab: Slab, span: slice, values: Tensor, gradient: Tensor, rate: float, count: int) -> None:
        """`values` and `gradient` are fp32, and `count` is this update's number, from 1."""
        options = self._options
        decay = (options.text_encoder_weight_decay or 0.0) if slab.is_text else options.weight_decay
        mean, square, (beta1, beta2) = slab.state["mean"][span], slab.state["square"][span], options.betas
        if mean.dtype == torch.uint8:
            blocks = slice(span.start // STATE_BLOCK, blocks_in(span.stop))
            scales = slab.state["mean_scales"][blocks], slab.state["square_scales"][blocks]
            self._kernels.optimizer_update_8bit_blockwise(
                "adam", gradient, values, mean, square, beta1, beta2, 0.0, 0.0, options.eps, count, rate,
                *self._codes, *scales, decay,
            )  # fmt: skip
        else:
            adamw(
                [values], [gradient], [mean], [square], [], [values.new_full((), count - 1)],
                fused=True, amsgrad=False, maximize=False,
                beta1=beta1, beta2=beta2, lr=rate, weight_decay=decay, eps=options.eps,
            )  # fmt: skip


@cache
def dynamic_codes() -> list[Tensor]:
    """The values that 8-bit state can take, for the signed mean and the unsigned square."""
    return [bitsandbytes_functions().create_dynamic_map(signed=signed) for signed in (True, False)]
