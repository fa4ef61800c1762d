"""prodigyopt's Prodigy over slabs, with its state held in them."""

import contextlib
import io
from typing import Any

import torch

from trainer.optim.slabs import Slab
from trainer.recipe.schema import Optimizer

_SCALARS = ("d", "d_max", "d_numerator", "k")


class Prodigy:
    def __init__(self, options: Optimizer, slabs: list[Slab], chunk_values: int) -> None:
        import prodigyopt

        # In chunks, because it makes temporaries the size of each tensor that it is given.
        self._chunks = [(slab, chunk) for slab in slabs for chunk in slab.values.split(chunk_values)]
        decays = {False: options.weight_decay, True: options.text_encoder_weight_decay}
        groups = [
            {"params": [chunk for slab, chunk in self._chunks if slab.is_text == is_text], "weight_decay": decay}
            for is_text, decay in decays.items()
        ]
        with contextlib.redirect_stdout(io.StringIO()):
            self._inner = prodigyopt.Prodigy(
                groups,
                betas=options.betas,
                eps=options.eps,
                beta3=options.prodigy.beta3,
                d_coef=options.prodigy.d_coef,
                decouple=options.prodigy.decouple,
                use_bias_correction=options.prodigy.bias_correction,
                safeguard_warmup=options.prodigy.safeguard_warmup,
            )
        for slab in slabs:
            slab.state["p0"] = slab.values.clone()
            slab.state |= {key: torch.zeros_like(slab.values) for key in ("s", "exp_avg", "exp_avg_sq")}
        for slab, chunk in self._chunks:
            span = self._span(slab, chunk)
            self._inner.state[chunk] = {"step": 0, **{key: state[span] for key, state in slab.state.items()}}

    def step(self, rate: float) -> float:
        """Returns the rate in effect: `rate` times Prodigy's estimate."""
        for slab, chunk in self._chunks:
            gradient = slab.gradient
            chunk.grad = None if gradient is None else gradient[self._span(slab, chunk)]
        for group in self._inner.param_groups:
            group["lr"] = rate
        effective = rate * self._inner.param_groups[0]["d"]
        self._inner.step()
        self._inner.zero_grad()
        return effective

    @property
    def scalars(self) -> dict[str, Any]:
        return {key: self._inner.param_groups[0][key] for key in _SCALARS}

    def restore(self, scalars: dict[str, Any]) -> None:
        for group in self._inner.param_groups:
            group.update(scalars)

    @staticmethod
    def _span(slab: Slab, chunk: torch.Tensor) -> slice:
        start = int(chunk.storage_offset() - slab.values.storage_offset())
        return slice(start, start + len(chunk))
