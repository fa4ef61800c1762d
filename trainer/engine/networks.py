"""The denoiser, with the encoders that are still needed while it runs."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from trainer.engine.rows import stack
from trainer.families.base import Family
from trainer.families.text import Fields, TextEncoder, TextOptions
from trainer.memory.modulation import Modulation
from trainer.memory.placement import Placed
from trainer.memory.transport import Transport


@dataclass
class Networks:
    family: Family
    transport: Transport
    dtype: torch.dtype
    placed: Placed
    modulation: Modulation | None = None
    encoders: dict[TextEncoder, nn.Module] = field(default_factory=dict)
    """Those whose outputs are not cached. Rows carry their token ids instead."""
    text_options: TextOptions = field(default_factory=TextOptions)
    casts_weights: bool = False
    """Trained fp32 weights under 16-bit arithmetic. Nothing else needs autocast."""

    def with_text(self, batch: Fields) -> Fields:
        encoded = dict(batch)
        for encoder, module in self.encoders.items():
            if (ids := encoded.pop(f"{encoder.name}.ids", None)) is not None:
                with self._autocast():
                    encoded |= encoder.qualified(encoder.encode(module, ids, self.text_options))
        return encoded

    def predict(self, latents: Tensor, time: Tensor, batch: Fields, guidance: float) -> Tensor:
        if self.modulation:
            self.modulation.select(batch["modulation"])
        with self._autocast():
            return self.family.predict(self.placed.module, latents.to(self.dtype), time, batch, guidance)

    @torch.no_grad()
    def modulation_table(self, rows: Sequence[Fields], guidance: float) -> Tensor:
        """On the host. Each row needs its `time` and the modulation encoder's fields."""
        assert self.modulation
        inputs = []
        # One by one, so that an encoder that is not cached needs no more memory than it does in a step.
        for row in rows:
            batch = self.with_text(stack([self._modulation_fields(row)], self.transport))
            inputs.append({key: value if key == "time" else value.to(self.dtype) for key, value in batch.items()})
        joined = {key: torch.cat([each[key] for each in inputs]) for key in inputs[0]}
        embedded = self.family.modulation_input(self.placed.module, joined["time"], joined, guidance)
        return self.modulation.compute(embedded, self.transport)

    def modules(self) -> Iterable[tuple[str, nn.Module]]:
        yield self.family.denoiser, self.placed.module
        yield from ((encoder.name, module) for encoder, module in self.encoders.items())

    def _modulation_fields(self, row: Fields) -> Fields:
        prefix = f"{self.family.modulation_encoder}."
        return {key: value for key, value in row.items() if key == "time" or key.startswith(prefix)}

    def _autocast(self) -> AbstractContextManager:
        dtype = self.dtype if self.casts_weights else None
        return torch.autocast(self.transport.device.type, dtype, enabled=self.casts_weights, cache_enabled=False)
