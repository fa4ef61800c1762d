"""From gradients to new weights: clipping, the optimizer, stochastic rounding and the moving average."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.devices.transport import Transport
from trainer.optim.adam import Adam
from trainer.optim.flat_parameters import FlatParameter, flatten_parameters
from trainer.optim.prodigy import Prodigy
from trainer.optim.rounding import round_into
from trainer.recipe.schema import Optimizer
from trainer.seeds import derive_seed


class Updater:
    """All of its state exists from the start, so the first step needs as much memory as any other."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        options: Optimizer,
        transport: Transport,
        *,
        text: Collection[str] = (),
        plus: Collection[str] = (),
        pack: bool = False,
        ema: float | None = None,
        seed: int = 0,
    ) -> None:
        """`text` names the text encoders' parameters, and `plus` those to which LoRA+ gives a higher rate."""
        self.parameters = parameters
        text_ratio = options.text_encoder_lora_plus or options.lora_plus
        ratios = {name: text_ratio if name in text else options.lora_plus for name in plus}
        self.flats = flatten_parameters(parameters, text, ratios, pack, transport)
        self.count = 0
        """Updates made so far."""
        self._options, self._transport, self._ema, self._seed = options, transport, ema, seed
        self._rule: Adam | Prodigy
        if options.name == "prodigy":
            self._rule = Prodigy(options, self.flats, transport.chunk_values)
        else:
            self._rule = Adam(options, self.flats, transport)
        if ema:
            for flat in self.flats:
                flat.state["average"] = flat.values.clone()

    def squared_norm(self, flats: list[FlatParameter]) -> Tensor:
        gradients = [gradient for flat in flats if (gradient := flat.gradient) is not None]
        chunks = [chunk for gradient in gradients for chunk in gradient.split(self._transport.chunk_values)]
        norms = [torch.linalg.vector_norm(chunk.float()) for chunk in chunks]
        return torch.stack(norms).square().sum() if norms else self._transport.empty([], torch.float32).zero_()

    def step(self, multiplier: float, norm: float, loss_scale: float = 1.0) -> float:
        """`norm` is the unscaled gradient's. Returns the denoiser's rate in effect."""
        limit = self._options.max_grad_norm
        factor = min(1.0, limit / (norm + 1e-6) if limit else 1.0) / loss_scale
        rate = multiplier * (self._options.lr or 0.0)
        self.count += 1
        if isinstance(self._rule, Prodigy):
            for flat in self.flats:
                if factor != 1 and flat.gradient is not None:
                    flat.gradient.mul_(factor)
            rate = self._rule.step(rate)
        for flat in self.flats:
            self._update(flat, multiplier, factor)
        return rate

    @contextmanager
    def stepping_in_backward(self, multiplier: float) -> Iterator[list[Tensor]]:
        """Updates each weight, and frees its gradient, as that arrives. Yields the gradients' squared norms."""
        squares: list[Tensor] = []

        def update(flat: FlatParameter, parameter: Any) -> None:
            squares.append(self.squared_norm([flat]))
            # Nothing can be skipped without waiting for the device, so a bad gradient is made to count as none.
            parameter.grad.masked_fill_(~squares[-1].isfinite(), 0)
            self._update(flat, multiplier, 1.0)

        self.count += 1
        hooks = [flat.first.register_post_accumulate_grad_hook(partial(update, flat)) for flat in self.flats]
        try:
            yield squares
        finally:
            for hook in hooks:
                hook.remove()

    def clear_gradients(self) -> None:
        for flat in self.flats:
            flat.clear_gradient()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this, the model holds the moving average, if there is one."""
        self._swap_average()
        try:
            yield
        finally:
            self._swap_average()

    def named_state(self) -> dict[str, Tensor]:
        return {name: state for flat in self.flats for name, state in flat.named_state()}

    @property
    def scalars(self) -> dict[str, Any]:
        return {"count": self.count, **({"prodigy": self._rule.scalars} if isinstance(self._rule, Prodigy) else {})}

    def restore(self, scalars: dict[str, Any]) -> None:
        self.count = scalars["count"]
        if isinstance(self._rule, Prodigy):
            self._rule.restore(scalars["prodigy"])

    @torch.no_grad()
    def _update(self, flat: FlatParameter, multiplier: float, factor: float) -> None:
        gradient, stored = flat.gradient, flat.values
        if gradient is None:
            return
        peak_rate = self._options.text_encoder_lr if flat.is_text else self._options.lr
        rate = multiplier * (peak_rate or 0.0) * flat.rate_ratio
        generator = None
        if stored.dtype != torch.float32:
            generator = torch.Generator(stored.device).manual_seed(derive_seed(self._seed, self.count, flat.name))
        for span in self._spans(flat):
            values = stored[span].float()
            if isinstance(self._rule, Adam):
                scaled = gradient[span].float()
                self._rule.update(flat, span, values, scaled if factor == 1 else scaled.mul_(factor), rate, self.count)
            if self._ema:
                # The decay starts low, so that a short run's average is not mostly the untrained weights.
                decay = min(self._ema, (1 + self.count) / (10 + self.count))
                average = flat.state["average"][span].float().lerp_(values, 1 - decay)
                if generator:
                    round_into(flat.state["average"][span], average, generator)
            if generator:
                round_into(stored[span], values, generator)
        flat.clear_gradient()

    def _spans(self, flat: FlatParameter) -> Iterator[slice]:
        count, size = len(flat.values), self._transport.chunk_values
        return (slice(start, min(start + size, count)) for start in range(0, count, size))

    def _swap_average(self) -> None:
        if not self._ema:
            return
        for flat in self.flats:
            for span in self._spans(flat):
                values, average = flat.values[span], flat.state["average"][span]
                held = values.clone()
                values.copy_(average)
                average.copy_(held)
