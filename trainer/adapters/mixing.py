"""Several LoRAs at chosen strengths, as one."""

from collections.abc import Sequence

import torch

from trainer.adapters.adapter import Adapter, LayerUpdate
from trainer.adapters.lokr import Kronecker, KroneckerSum
from trainer.adapters.low_rank import LowRank, low_rank
from trainer.errors import BadInput


def mix(adapters: Sequence[tuple[Adapter, float]]) -> Adapter:
    """The result is exact."""
    layers: dict[tuple[str, str], list[LayerUpdate]] = {}
    for adapter, strength in adapters:
        for component, updates in adapter.items():
            for name, update in updates.items():
                if not update.is_additive and len(adapters) > 1:
                    raise BadInput(
                        "A DoRA cannot be mixed with other LoRAs.", "Merge it first: export --format merged."
                    )
                layers.setdefault((component, name), []).append(update.scaled(strength))
    mixed: Adapter = {}
    for (component, name), parts in layers.items():
        mixed.setdefault(component, {})[name] = _summed(parts)
    return mixed


def _summed(updates: list[LayerUpdate]) -> LayerUpdate:
    if not all(isinstance(update, LowRank) for update in updates):
        return KroneckerSum(tuple(map(Kronecker.of, updates)))
    parts = [low_rank(update) for update in updates]
    down = torch.cat([part.down.flatten(1) for part in parts])
    up = torch.cat([part.up.flatten(1) for part in parts], dim=1)
    return LowRank(down, up, parts[0].magnitude)
