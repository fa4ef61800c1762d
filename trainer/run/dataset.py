"""A run's rows: which come at each step, and their cached captions and pictures."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trainer.caching.latents import Latents
from trainer.caching.texts import Texts
from trainer.data.stream import Draw, RowStream
from trainer.families.parts.component import Fields
from trainer.families.parts.text_encoder import TextEncoder


@dataclass(frozen=True)
class CachedDataset:
    stream: RowStream
    texts: Texts
    latents: Latents

    def draws(self, step: int) -> list[Draw]:
        return self.stream.draws(step)

    def text(self, caption: str, encoders: Sequence[TextEncoder], live: Collection[TextEncoder]) -> Fields:
        return self.texts.fields(caption, live, encoders)

    def picture(self, draw: Draw) -> Fields:
        return self.latents.fields((draw.example, draw.flip), draw.crop)
