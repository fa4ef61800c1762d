"""A layer with a LoKr. Its input goes through each factor in turn, so the Kronecker product is never formed."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.adapters.lokr import Kronecker


class KroneckerTerm(nn.Module):
    """Parameters without values, in the shapes of `like`."""

    gate: Tensor | None = None
    """Set by `StepDropout`."""

    def __init__(self, like: Kronecker, scale: float) -> None:
        super().__init__()
        self.small, self.down = _unloaded(like.small), _unloaded(like.down)
        self.up = None if like.up is None else _unloaded(like.up)
        self.rows, self.scale = like.rows, scale

    def on_features(self, x: Tensor) -> Tensor:
        """The features are cut into groups. The large matrix maps each group, and the small one mixes the groups."""
        groups = x.reshape(-1, self.small.shape[1], self.down.shape[1])
        low = functional.linear(groups, self.down.to(x.dtype))
        mixed = functional.linear(low.mT, self._scaled_small(x.dtype)).mT
        if self.up is not None:
            mixed = functional.linear(mixed, self.up.to(x.dtype))
        output = mixed.reshape(*x.shape[:-1], -1)
        return output[..., self.rows[0] : self.rows[1]] if self.rows else output

    def on_channels(self, x: Tensor, base: Any) -> Tensor:
        """Likewise, with each group of channels convolved as a picture of its own."""
        groups = x.reshape(-1, self.down.shape[1], *x.shape[2:])
        low = functional.conv2d(groups, self.down.to(x.dtype), None, base.stride, base.padding, base.dilation)
        small = self._scaled_small(x.dtype)
        mixed = torch.einsum("og,ngrhw->norhw", small, low.unflatten(0, (len(x), -1)))
        if self.up is not None:
            mixed = torch.einsum("cr,norhw->nochw", self.up.to(x.dtype), mixed)
        return mixed.flatten(1, 2)

    def _scaled_small(self, dtype: torch.dtype) -> Tensor:
        small = self.small * self.scale
        return (small if self.gate is None else small * self.gate).to(dtype)


class KroneckerLayer(nn.Module):
    """Takes a linear or convolutional layer's place, and holds it under the name that peft's layers do."""

    def __init__(self, base: nn.Module, terms: Sequence[KroneckerTerm], dropout: float) -> None:
        super().__init__()
        self.base_layer: Any = base
        self.lokr: Any = nn.ModuleList(terms)
        self.lora_dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    @property
    def weight(self) -> Tensor:
        """Some models read a layer's type from this, or from its bias."""
        return self.base_layer.weight

    @property
    def bias(self) -> Tensor | None:
        return self.base_layer.bias

    def forward(self, x: Tensor) -> Tensor:
        output, dropped = self.base_layer(x), self.lora_dropout(x)
        for term in self.lokr:
            if isinstance(self.base_layer, nn.Conv2d):
                output = output + term.on_channels(dropped, self.base_layer)
            else:
                output = output + term.on_features(dropped)
        return output


def kronecker_layers(module: nn.Module) -> Iterator[tuple[str, KroneckerLayer]]:
    return ((name, layer) for name, layer in module.named_modules() if isinstance(layer, KroneckerLayer))


def _unloaded(like: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(like.shape, device="meta"))
