"""The autoencoder of Stable Diffusion and Flux.1."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from trainer.families.parts.autoencoder import Autoencoder, Size, blend
from trainer.families.parts.component import Config, OriginalLayer
from trainer.weights import Weights

_OLD_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
_VAE_LAYERS = {
    "conv_shortcut": "nin_shortcut",
    "group_norm": "norm",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "proj_out",
}


@dataclass(frozen=True)
class KlAutoencoder(Autoencoder):
    name: str = "vae"
    class_name: str = "AutoencoderKL"

    file_prefixes = ("first_stage_model.", "vae.")

    def scale(self, config: Config) -> int:
        return int(2 ** (len(config["block_out_channels"]) - 1))

    def channels(self, config: Config) -> int:
        return config["latent_channels"]

    def encode(self, module: Any, pictures: Tensor) -> tuple[Tensor, Tensor]:
        posterior, config = module.encode(pictures).latent_dist, module.config
        mean = posterior.mean.float() - (config.shift_factor or 0.0)
        return mean * config.scaling_factor, posterior.std.float() * config.scaling_factor

    def decode(self, module: Any, latents: Tensor) -> Tensor:
        unscaled = latents / module.config.scaling_factor + (module.config.shift_factor or 0.0)
        return module.decode(unscaled, return_dict=False)[0]

    def tile(self, module: Any, pixels: int) -> None:
        module.enable_tiling()
        module.blend_v, module.blend_h = partial(blend, 2), partial(blend, 3)
        module.tile_sample_min_size = min(module.tile_sample_min_size, pixels)
        module.tile_latent_min_size = module.tile_sample_min_size // KlAutoencoder.scale(self, module.config)

    def small_config(self, config: Config, size: Size) -> Config:
        levels = 2 if size == "tiny" else len(config["block_out_channels"])
        return {
            "block_out_channels": [32 if size == "mid" else 8] * levels,
            "down_block_types": ["DownEncoderBlock2D"] * levels,
            "up_block_types": ["UpDecoderBlock2D"] * levels,
            "layers_per_block": 1,
            "norm_num_groups": 4,
            "sample_size": {"tiny": 16, "narrow": 128, "mid": 256}[size],
        }

    def unlike(self, config: Config, stored: Weights) -> str | None:
        first = stored.get("decoder.conv_in.weight")
        if first is None or len(first.shape) != 4 or "encoder.conv_in.weight" not in stored:
            return "holds no VAE with both encoder and decoder"
        if first.shape[1] != config["latent_channels"]:
            return f"has {first.shape[1]} latent channels, not {config['latent_channels']}"
        return None

    def latent_factor(self, config: Config) -> float | None:
        return config.get("scaling_factor", 0.18215)

    def spellings(self, name: str) -> list[str]:
        return [name, re.sub(r"to_(q|k|v|out\.0)", lambda match: _OLD_NAMES[match[0]], name)]

    def is_in_original_layout(self, stored: Weights) -> bool:
        return "decoder.mid.block_1.conv1.weight" in stored

    def original_tensors(self, config: Config, name: str) -> list[OriginalLayer]:
        layer, kind = name.rsplit(".", 1)
        return [OriginalLayer(f"{original_name(config, layer)}.{kind}")]


def kl_config(pixels: int, channels: int = 4, **rest: object) -> Config:
    return {
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 2,
        "latent_channels": channels,
        "sample_size": pixels,
        **rest,
    }


def original_name(config: Config, layer: str) -> str:
    match = re.fullmatch(r"(\w+)\.(down|mid|up)_blocks?\.(?:(\d+)\.)?(\w+)\.(\d+)\.(.+)", layer)
    if not match:
        return layer.replace("conv_norm_out", "norm_out")
    half, side, level, kind, index, rest = match.groups()
    rest = _VAE_LAYERS.get(rest, rest)
    if side == "mid":
        return f"{half}.mid.{'block' if kind == 'resnets' else 'attn'}_{int(index) + 1}.{rest}"
    if side == "up":  # numbered by resolution, not in the order in which they run
        level = len(config["block_out_channels"]) - 1 - int(level)
    return f"{half}.{side}.{level}.{f'block.{index}' if kind == 'resnets' else f'{side}sample'}.{rest}"
