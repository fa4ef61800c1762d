"""AdamW on part of a flat parameter, through torch's fused kernel or bitsandbytes' 8-bit one."""

from functools import cache

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from trainer.devices.transport import Transport
from trainer.memory.quantisation import bitsandbytes_functions
from trainer.optim.flat_parameters import STATE_BLOCK, FlatParameter, blocks_in
from trainer.recipe.schema import Optimizer


class Adam:
    def __init__(self, options: Optimizer, flats: list[FlatParameter], transport: Transport) -> None:
        self._options = options
        for flat in flats:
            count, is_8bit = len(flat.values), options.name == "adamw8bit" and not flat.is_small
            for key in ("mean", "square"):
                flat.state[key] = transport.empty([count], torch.uint8 if is_8bit else torch.float32).zero_()
                if is_8bit:
                    flat.state[f"{key}_scales"] = transport.empty([blocks_in(count)], torch.float32).zero_()
        if options.name == "adamw8bit":
            self._kernels = bitsandbytes_functions()
            self._codes = [transport.to_device(code) for code in dynamic_codes()]

    def update(
        self, flat: FlatParameter, span: slice, values: Tensor, gradient: Tensor, rate: float, count: int
    ) -> None:
        """`values` and `gradient` are fp32, and `count` is this update's number, from 1."""
        options = self._options
        decay = (options.text_encoder_weight_decay or 0.0) if flat.is_text else options.weight_decay
        mean, square, (beta1, beta2) = flat.state["mean"][span], flat.state["square"][span], options.betas
        if mean.dtype == torch.uint8:
            blocks = slice(span.start // STATE_BLOCK, blocks_in(span.stop))
            scales = flat.state["mean_scales"][blocks], flat.state["square_scales"][blocks]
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
