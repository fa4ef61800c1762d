"""What the engine needs to know of an autoencoder."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from trainer.families.parts.component import Component, Config
from trainer.weights import Weights

Half = Literal["encoder", "decoder"]
Size = Literal["tiny", "narrow", "mid"]
"""`tiny` is the least that works, `narrow` keeps every layer's name, `mid` is large enough to measure."""


@dataclass(frozen=True)
class Autoencoder(Component, ABC):
    file_prefixes: ClassVar[tuple[str, ...]] = ("vae.",)
    """Of its tensors' names in a file that holds a whole model."""

    @abstractmethod
    def scale(self, config: Config) -> int:
        """Pixels along one side of a latent's cell."""

    @abstractmethod
    def channels(self, config: Config) -> int: ...

    @abstractmethod
    def encode(self, module: Any, pictures: Tensor) -> tuple[Tensor, Tensor]:
        """From (rows, 3, height, width) in [-1, 1] to the latents' fp32 mean and deviation, at the denoiser's scale."""

    @abstractmethod
    def decode(self, module: Any, latents: Tensor) -> Tensor:
        """From the denoiser's latents to (rows, 3, height, width), in about [-1, 1]."""

    @abstractmethod
    def tile(self, module: Any, pixels: int) -> None:
        """Has it work on overlapping tiles of at most this side."""

    @abstractmethod
    def small_config(self, config: Config, size: Size) -> Config:
        """Overrides that make it small."""

    def keep_only(self, module: Any, half: Half) -> None:
        setattr(module, "decoder" if half == "encoder" else "encoder", None)

    def unlike(self, config: Config, stored: Weights) -> str | None:
        """Why these weights cannot replace its own, as in `has 4 latent channels, not 16`."""
        return None

    def latent_factor(self, config: Config) -> float | None:
        """The one number by which latents are scaled, if there is one. It tells autoencoders of one shape apart."""
        return None


def blend(axis: int, before: Tensor, tile: Tensor, overlap: int) -> Tensor:
    """Fades a tile's start in over its neighbour's end, in one operation where diffusers takes five a line."""
    overlap = min(before.shape[axis], tile.shape[axis], overlap)
    start, end = tile.narrow(axis, 0, overlap), before.narrow(axis, before.shape[axis] - overlap, overlap)
    fade = torch.arange(overlap, 0, -1, device=tile.device) / overlap
    start.lerp_(end, fade.to(tile.dtype).view(-1, *[1] * (3 - axis)))
    return tile
