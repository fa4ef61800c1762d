"""Pictures to latent distributions, and latents to pictures."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from trainer.engine.build import Changes, prepare
from trainer.memory.placement import Layout, place
from trainer.memory.settings import Settings
from trainer.memory.transport import Transport
from trainer.models.model import Model

_TILE_PIXELS = 256


class Vae:
    """One half of the VAE. It takes tensors from anywhere, and returns them where it runs."""

    def __init__(
        self, model: Model, half: Literal["encoder", "decoder"], dtype: torch.dtype, tiled: bool, transport: Transport
    ) -> None:
        skeleton = prepare(model, "vae", Changes())
        vae: Any = skeleton.module
        setattr(vae, "decoder" if half == "encoder" else "encoder", None)
        if tiled:
            vae.enable_tiling()
            vae.blend_v, vae.blend_h = partial(_blend, 2), partial(_blend, 3)
            vae.tile_sample_min_size = min(vae.tile_sample_min_size, _TILE_PIXELS)
            vae.tile_latent_min_size = vae.tile_sample_min_size // model.family.vae_scale
        place(vae, skeleton.sources, [], Layout(dtype), transport)
        self.module, self._dtype, self._transport = vae, dtype, transport
        self._scale, self._shift = vae.config.scaling_factor, vae.config.shift_factor or 0.0

    @classmethod
    def for_training(
        cls, model: Model, half: Literal["encoder", "decoder"], settings: Settings, transport: Transport
    ) -> "Vae":
        """For pictures that are trained on, where tiling counts as a loss of accuracy."""
        where = transport.on_host() if settings.vae_on_cpu else transport
        return cls(model, half, model.family.vae_dtype(settings.dtype), settings.vae_tiling, where)

    @classmethod
    def for_samples(cls, model: Model, settings: Settings, transport: Transport) -> "Vae":
        return cls(model, "decoder", model.family.vae_dtype(settings.dtype), settings.tile_samples, transport)

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """From (rows, height, width, 3) bytes to each latent's mean and deviation, scaled for the denoiser."""
        pictures = self._transport.to_device(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
        pictures = pictures.to(self._dtype)
        posterior = self.module.encode(pictures).latent_dist
        return torch.stack([posterior.mean.float() - self._shift, posterior.std.float()], dim=1) * self._scale

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """To (rows, height, width, 3), from 0 to 255."""
        unscaled = self._transport.to_device(latents, self._dtype) / self._scale + self._shift
        pictures = self.module.decode(unscaled, return_dict=False)[0]
        return (pictures.float() / 2 + 0.5).clamp_(0, 1).mul_(255).round_().permute(0, 2, 3, 1)


def _blend(axis: int, before: Tensor, tile: Tensor, overlap: int) -> Tensor:
    """Fades a tile's start in over its neighbour's end, in one operation where diffusers takes five a line."""
    overlap = min(before.shape[axis], tile.shape[axis], overlap)
    start, end = tile.narrow(axis, 0, overlap), before.narrow(axis, before.shape[axis] - overlap, overlap)
    fade = torch.arange(overlap, 0, -1, device=tile.device) / overlap
    start.lerp_(end, fade.to(tile.dtype).view(-1, *[1] * (3 - axis)))
    return tile
