"""Qwen-Image 2.1's autoencoder, whose pictures have an alpha channel."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.families.parts.autoencoder import Size
from trainer.families.parts.component import Config, OriginalLayer
from trainer.families.parts.qwen_image_vae import RESIDUAL_LAYERS, QwenImageAutoencoder
from trainer.weights import Weights

_IN_STAGE = re.compile(r"(\w+)\.(down|up)_blocks\.(\d+)\.(?:resnets\.(\d+)|\w+sampler)\.(.+)\.(\w+)")


@dataclass(frozen=True)
class RgbaAutoencoder(QwenImageAutoencoder):
    """Pictures go in opaque, and come out laid over white."""

    class_name: str = "AutoencoderKLQwenImage21"

    def encode(self, module: Any, pictures: Tensor) -> tuple[Tensor, Tensor]:
        return super().encode(module, nn.functional.pad(pictures, (0, 0, 0, 0, 0, 1), value=1.0))

    def decode(self, module: Any, latents: Tensor) -> Tensor:
        with module.decoder.register_forward_pre_hook(_as_first_frame, with_kwargs=True):
            colour, alpha = super().decode(module, latents).float().clamp(-1, 1).split(3, dim=1)
        return torch.addcmul(colour, 1 - colour, 1 - alpha, value=0.5)

    def small_config(self, config: Config, size: Size) -> Config:
        """The scale stays, because the stock pipeline takes it for granted."""
        width = 16 if size == "mid" else 4
        widths = {"base_dim": width, "decoder_base_dim": width}
        return widths | {"dim_mult": [1, 1, 2, 4, 4], "num_res_blocks": 1} if size == "tiny" else widths

    def unlike(self, config: Config, stored: Weights) -> str | None:
        first = "conv1" if self.is_in_original_layout(stored) else "conv_in"
        decoder, encoder = stored.get(f"decoder.{first}.weight"), stored.get(f"encoder.{first}.weight")
        if decoder is None or encoder is None:
            return "is not Qwen-Image 2.1's VAE, with both encoder and decoder"
        if decoder.shape[1] != config["z_dim"]:
            return f"has {decoder.shape[1]} latent channels, not {config['z_dim']}"
        return None

    def original_tensors(self, config: Config, name: str) -> list[OriginalLayer]:
        """Wan 2.2's layout, which numbers the blocks within each stage."""
        match = _IN_STAGE.fullmatch(name)
        if match is None:
            return super().original_tensors(config, name)
        half, way, stage, resnet, layer, kind = match.groups()
        resampler = config["num_res_blocks"] + (way == "up")
        block = f"{half}.{way}samples.{stage}.{way}samples.{resnet or resampler}"
        return [OriginalLayer(f"{block}.{RESIDUAL_LAYERS.get(layer, layer)}.{kind}")]


def _as_first_frame(decoder: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """Otherwise its shortcuts double the frames."""
    return args, kwargs | {"first_chunk": True}
