"""The training pictures as the model sees them, for the report. They are never uploaded."""

from dataclasses import dataclass

from trainer.data.catalog import Catalog
from trainer.data.example import Example
from trainer.data.framing import thumbnail
from trainer.errors import BadInput
from trainer.publish.samples import data_address
from trainer.recipe.schema import Data

MOST_SHOWN = 60
_LONG_SIDE = 224


@dataclass(frozen=True)
class Preview:
    example: Example
    picture: str
    references: list[str]
    """As data addresses."""


@dataclass(frozen=True)
class Previews:
    shown: list[Preview]
    total: int


def previews(catalog: Catalog, data: Data) -> Previews:
    """Each picture once, at the largest size that it is trained at. Of many, an even selection."""
    by_size = sorted(catalog.subjects, key=lambda example: example.bucket.area)
    largest = {(example.name, example.digest, example.caption): example for example in by_size}
    examples = [largest[key] for key in sorted(largest)]
    count = min(len(examples), MOST_SHOWN)
    shown = []
    for example in (examples[index * len(examples) // count] for index in range(count)):
        try:
            references = [_thumbnail(each, data.but(masked_loss=False)) for each in example.references]
            shown.append(Preview(example, _thumbnail(example, data), references))
        except (BadInput, OSError):  # moved since it was encoded, which need not end the run
            continue
    return Previews(shown, len(examples))


def _thumbnail(example: Example, data: Data) -> str:
    return data_address(thumbnail(example, data, _LONG_SIDE))
