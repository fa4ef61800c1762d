"""Several LoRAs at chosen strengths, as one."""

from collections.abc import Sequence

import torch

from trainer.errors import BadInput
from trainer.lora.adapter import Adapter, LayerUpdate


def mix(adapters: Sequence[tuple[Adapter, float]]) -> Adapter:
    """Ranks are laid side by side, which is exact."""
    layers: dict[tuple[str, str], list[LayerUpdate]] = {}
    for adapter, strength in adapters:
        for component, updates in adapter.items():
            for name, update in updates.items():
                if update.magnitude is not None and len(adapters) > 1:
                    raise BadInput(
                        "A DoRA cannot be mixed with other LoRAs.", "Merge it first: export --format merged."
                    )
                scaled = LayerUpdate(update.down, update.up * strength, update.magnitude)
                layers.setdefault((component, name), []).append(scaled)
    mixed: Adapter = {}
    for (component, name), parts in layers.items():
        down = torch.cat([part.down.flatten(1) for part in parts])
        up = torch.cat([part.up.flatten(1) for part in parts], dim=1)
        mixed.setdefault(component, {})[name] = LayerUpdate(down, up, parts[0].magnitude)
    return mixed
