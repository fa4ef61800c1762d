"""What it takes to train a step-distilled model without undoing its distillation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PublishedAdapter:
    """A training adapter on the hub. `rank` and `layers` let preflight count it before it is downloaded."""

    repository: str
    file: str
    rank: int
    layers: tuple[str, ...]
    """Endings of the denoiser's layers, as in `lora.targets`."""

    @property
    def name(self) -> str:
        """As `base.training_adapter` takes it."""
        return f"{self.repository}/{self.file}"


@dataclass(frozen=True)
class Distillation:
    base: str
    """The hub id of the model to train instead."""
    adapter: PublishedAdapter | None = None
