"""The loop that people write with diffusers and peft. Its step shares no code with the engine."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.families.text import Fields
from trainer.lora.targets import denoiser_targets
from trainer.memory.transport import Transport
from trainer.models.model import Model
from trainer.recipe.schema import Lora


@dataclass(frozen=True)
class StockSetting:
    checkpointing: bool = False
    nf4: bool = False

    def __str__(self) -> str:
        return ("all blocks checkpointed" if self.checkpointing else "no checkpointing") + ", NF4 base" * self.nf4


FASTEST_FIRST = [StockSetting(checkpointing, nf4) for nf4 in (False, True) for checkpointing in (False, True)]


def stock_denoiser(model: Model, lora: Lora, setting: StockSetting, dtype: torch.dtype, transport: Transport) -> Any:
    from peft import LoraConfig, inject_adapter_in_model

    family = model.family
    denoiser: Any = family.skeleton(family.denoiser)
    weights, targets = (
        model.weights_for(family.denoiser, denoiser),
        denoiser_targets(denoiser, lora, family.lora_presets),
    )
    for name, layer in list(denoiser.named_modules()):
        for attribute, _ in list(layer.named_parameters(recurse=False)):
            values = transport.to_device(weights[f"{name}.{attribute}"].read(), dtype)
            setattr(layer, attribute, nn.Parameter(values, requires_grad=False))
        if setting.nf4 and isinstance(layer, nn.Linear):
            denoiser.set_submodule(name, _in_nf4(layer))
    denoiser.is_loaded_in_4bit = setting.nf4
    config = LoraConfig(r=lora.rank, lora_alpha=lora.rank, target_modules="|".join(map(re.escape, targets)))
    # peft would cast the adapters to the base's type, which fake tensors do not survive.
    with torch.device("meta"):
        inject_adapter_in_model(config, denoiser)
    for name, layer in denoiser.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):
            bound = layer.in_features**-0.5 * ("lora_A" in name)
            layer.weight = nn.Parameter(transport.empty(layer.weight.shape, torch.float32).uniform_(-bound, bound))
    if setting.checkpointing:
        denoiser.enable_gradient_checkpointing()
    return denoiser.train()


class StockLoop:
    """Cached inputs that are already on the device, autocast, clipping and 8-bit Adam."""

    def __init__(self, denoiser: Any, dtype: torch.dtype) -> None:
        import bitsandbytes

        self._denoiser, self._dtype = denoiser, dtype
        self._trained = [parameter for parameter in denoiser.parameters() if parameter.requires_grad]
        self._optimizer = bitsandbytes.optim.AdamW8bit(self._trained, lr=1e-4)

    def step(self, batch: Fields) -> float:
        mean, deviation = batch["latent"].unbind(1)
        latents = (mean + deviation * torch.randn_like(mean)).to(self._dtype)
        noise, level = torch.randn_like(latents), torch.rand(len(latents), device=latents.device)
        noisy = torch.lerp(latents, noise, level.view(-1, 1, 1, 1).to(latents))
        with torch.autocast(latents.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            prediction = self._predict(noisy, level, batch)
        loss = nn.functional.mse_loss(prediction.float(), noise.float().view_as(prediction))
        loss.backward()
        nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()

    def _predict(self, noisy: Tensor, level: Tensor, batch: Fields) -> Tensor:
        if hasattr(self._denoiser, "down_blocks"):
            tokens = torch.cat([value for key, value in batch.items() if key.endswith(".tokens")], dim=-1)
            added = {"text_embeds": batch.get("text_encoder_2.pooled"), "time_ids": batch["size_ids"]}
            return self._denoiser(noisy, (level * 999).long(), tokens, added_cond_kwargs=added).sample
        from diffusers import FluxPipeline

        rows, channels, height, width = noisy.shape
        tokens = batch["text_encoder_2.tokens"]
        return self._denoiser(
            hidden_states=FluxPipeline._pack_latents(noisy, rows, channels, height, width),
            timestep=level,
            guidance=torch.ones_like(level) if self._denoiser.config.guidance_embeds else None,
            pooled_projections=batch["text_encoder.pooled"],
            encoder_hidden_states=tokens,
            txt_ids=tokens.new_zeros(tokens.shape[1], 3),
            img_ids=FluxPipeline._prepare_latent_image_ids(rows, height // 2, width // 2, noisy.device, noisy.dtype),
        ).sample


def _in_nf4(layer: nn.Linear) -> nn.Module:
    from bitsandbytes.nn import Linear4bit, Params4bit

    packed = Linear4bit(
        layer.in_features, layer.out_features, False, layer.weight.dtype, quant_type="nf4", device="meta"
    )
    packed.weight = Params4bit(layer.weight.data, requires_grad=False, quant_type="nf4", module=packed)
    packed.bias = layer.bias
    return packed.to(layer.weight.device)
