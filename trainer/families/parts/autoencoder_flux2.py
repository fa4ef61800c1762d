"""The autoencoder of Flux.2 and FLUX 3."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from trainer.families.parts.autoencoder import Size
from trainer.families.parts.autoencoder_kl import KlAutoencoder, kl_config
from trainer.families.parts.component import Config, OriginalLayer
from trainer.weights import Weights

FLUX2_VAE = kl_config(1024, 32)

_PATCH = 2
_NESTED_IN = {"quant_conv": "encoder", "post_quant_conv": "decoder"}


@dataclass(frozen=True)
class Flux2Autoencoder(KlAutoencoder):
    """Each 2x2 patch of its output is one cell of the latent, normalised by statistics that its file holds."""

    class_name: str = "AutoencoderKLFlux2"

    def scale(self, config: Config) -> int:
        return _PATCH * super().scale(config)

    def channels(self, config: Config) -> int:
        return _PATCH**2 * super().channels(config)

    def encode(self, module: Any, pictures: Tensor) -> tuple[Tensor, Tensor]:
        posterior, (centre, spread) = module.encode(pictures).latent_dist, _statistics(module)
        mean, deviation = (
            nn.functional.pixel_unshuffle(each.float(), _PATCH) for each in (posterior.mean, posterior.std)
        )
        return (mean - centre) / spread, deviation / spread

    def decode(self, module: Any, latents: Tensor) -> Tensor:
        centre, spread = _statistics(module)
        unscaled = (latents * spread + centre).to(latents.dtype)
        return module.decode(nn.functional.pixel_shuffle(unscaled, _PATCH), return_dict=False)[0]

    def small_config(self, config: Config, size: Size) -> Config:
        return super().small_config(config, size) | {"decoder_block_out_channels": None}

    def unlike(self, config: Config, stored: Weights) -> str | None:
        if problem := super().unlike(config, stored):
            return problem
        return None if "bn.running_var" in stored else "lacks the latents' statistics (bn.running_var)"

    def latent_factor(self, config: Config) -> None:
        return None

    def original_tensors(self, config: Config, name: str) -> list[OriginalLayer]:
        """Its makers keep the two outer convolutions inside the halves, and ComfyUI outside."""
        if half := _NESTED_IN.get(name.partition(".")[0]):
            return [OriginalLayer(f"{half}.{name}"), OriginalLayer(name)]
        return super().original_tensors(config, name)


def _statistics(module: Any) -> tuple[Tensor, Tensor]:
    variance = module.bn.running_var.float() + module.config.batch_norm_eps
    return module.bn.running_mean.float()[:, None, None], variance.sqrt()[:, None, None]
