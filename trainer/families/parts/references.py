"""How a row carries the pictures that an edit model is shown."""

from collections.abc import Iterable

from torch import Tensor

from trainer.families.parts.component import Fields

_PREFIX = "reference."


def reference_fields(latents: Iterable[Tensor]) -> Fields:
    return {f"{_PREFIX}{index}": latent for index, latent in enumerate(latents)}


def references_in(row: Fields) -> list[Tensor]:
    """In their order: clean latents at the denoiser's scale, each of its own size. A row may have none."""
    return [row[f"{_PREFIX}{index}"] for index in range(sum(key.startswith(_PREFIX) for key in row))]
