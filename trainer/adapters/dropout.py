"""Rank and module dropout: for one step, some of a layer's ranks or its whole adapter are left out."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from trainer.adapters.adapter import ADAPTER
from trainer.adapters.lokr_layer import KroneckerLayer
from trainer.devices.transport import Transport
from trainer.recipe.schema import Lora
from trainer.seeds import derive_seed

# Blocks share compiled code, which takes a module's tensor to start on 16 bytes if the first block's did.
_ALIGNED_VALUES = 4


class StepDropout:
    """Gives each layer a `gate`, with a multiplier for each rank.

    The gates are drawn on the host and written in place. So every pass, process and recomputation of a step sees the
    same ones, and so does a recorded graph.
    """

    def __init__(self, layers: Mapping[str, Any], lora: Lora, seed: int, transport: Transport) -> None:
        self._lora, self._seed, self._transport = lora, seed, transport
        gated = [_gated_part(layers[name]) for name in sorted(layers)]
        width = math.ceil(max(rank for _, rank in gated) / _ALIGNED_VALUES) * _ALIGNED_VALUES
        self._gates = transport.empty([len(gated), width], torch.float32).fill_(1)
        for (part, rank), gate in zip(gated, self._gates.unbind(), strict=True):
            part.gate = gate[:rank]

    def draw(self, step: int) -> None:
        lora, (layers, ranks) = self._lora, self._gates.shape
        generator = torch.Generator().manual_seed(derive_seed(self._seed, "adapter dropout", step))
        kept_layers = torch.rand(layers, 1, generator=generator) >= lora.module_dropout
        kept_ranks = torch.rand(layers, ranks, generator=generator) >= lora.rank_dropout
        # As in kohya, the other ranks make up for dropped ones, and nothing makes up for a dropped layer.
        self._gates.copy_(self._transport.to_device((kept_layers & kept_ranks).float() / (1 - lora.rank_dropout)))

    def keep_all(self) -> None:
        """Until the next `draw`."""
        self._gates.fill_(1)


def _gated_part(layer: Any) -> tuple[Any, int]:
    if isinstance(layer, KroneckerLayer):
        [term] = layer.lokr
        return term, 1
    return layer, layer.r[ADAPTER]
