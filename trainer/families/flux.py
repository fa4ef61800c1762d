"""Flux.1 dev and schnell."""

import math
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from trainer.families.base import Config, Configs, Family, SamplingDefaults, Size
from trainer.families.flux_attention import JointAttention, RotaryTable
from trainer.families.text import T5, Clip, Fields
from trainer.memory.blocks import Block
from trainer.objectives import Flow, Objective

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
_FEED_FORWARD = ("net.0.proj", "net.2", "proj_mlp", "single_transformer_blocks.*.proj_out")
_MODULATION = ("norm1.linear", "norm1_context.linear", "norm.linear", "norm_out.linear")


class Flux(Family):
    name = "flux"
    denoiser = "transformer"
    denoiser_class = "FluxTransformer2DModel"
    encoders = (Clip("text_encoder", "CLIPTextModel", pooled=True), T5("text_encoder_2", "T5EncoderModel"))
    lora_presets: ClassVar = {
        "default": _ATTENTION + _FEED_FORWARD,
        "attention": _ATTENTION,
        "attention_mlp": _ATTENTION + _FEED_FORWARD,
        "all_linear": _ATTENTION + _FEED_FORWARD + _MODULATION[:3],
    }
    default_timesteps = "shifted"
    published_dtype = torch.bfloat16
    overflows_fp16 = True
    uses_negative_prompt = False
    modulation_sources = ("time_text_embed",)
    modulation_encoder = "text_encoder"

    @classmethod
    def recognises(cls, configs: Configs) -> bool:
        config = configs.get("transformer", {})
        return (
            config.get("_class_name") == cls.denoiser_class
            and {"vae", "text_encoder", "text_encoder_2"} <= configs.keys()
            and config["in_channels"] == 4 * configs["vae"]["latent_channels"]
        )

    @property
    def takes_guidance(self) -> bool:
        return bool(self.configs["transformer"].get("guidance_embeds"))

    @property
    def title(self) -> str:
        return "Flux.1-dev" if self.takes_guidance else "Flux.1-schnell"

    @property
    def native_resolution(self) -> int:
        return self.configs["vae"]["sample_size"]

    @property
    def pixel_multiple(self) -> int:
        return 2 * self.vae_scale

    @property
    def objective_type(self) -> type[Objective]:
        return Flow

    @property
    def sampling_defaults(self) -> SamplingDefaults:
        return SamplingDefaults(steps=28, guidance=3.5) if self.takes_guidance else SamplingDefaults(4, 0.0)

    @property
    def training_caveat(self) -> str | None:
        blurring = "Training wears away schnell's distillation, so its 4-step pictures blur. Flux.1-dev trains better."
        return None if self.takes_guidance else blurring

    def objective(self) -> Objective:
        return Flow()

    def time_shift(self, width: int, height: int) -> float:
        config = self.configs["scheduler"]
        if not config.get("use_dynamic_shifting"):
            return config.get("shift", 1.0)
        tokens = width * height / self.pixel_multiple**2
        fewest, most = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        low, high = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        return math.exp(low + (high - low) * (tokens - fewest) / (most - fewest))

    def vae_dtype(self, compute: torch.dtype) -> torch.dtype:
        return compute if compute == torch.bfloat16 else torch.float32

    def blocks(self, denoiser: Any) -> list[Block]:
        double, single = len(denoiser.transformer_blocks), len(denoiser.single_transformer_blocks)
        return [
            *(Block(f"transformer_blocks.{i}", tails=("ff.net.2", "ff_context.net.2")) for i in range(double)),
            *(Block(f"single_transformer_blocks.{i}", tails=("proj_out",)) for i in range(single)),
        ]

    def tune(self, denoiser: Any) -> None:
        denoiser.pos_embed = RotaryTable(denoiser.pos_embed)
        denoiser.set_attn_processor(JointAttention())

    def predict(self, denoiser: Any, latents: Tensor, time: Tensor, row: Fields, guidance: float) -> Tensor:
        tokens, (height, width) = row["text_encoder_2.tokens"], latents.shape[-2:]
        text_ids, image_ids = denoiser.pos_embed.select(tokens.shape[1], height // 2, width // 2, latents.device)
        packed = denoiser(
            hidden_states=pack(latents),
            timestep=time,
            guidance=torch.full_like(time, guidance, dtype=torch.float32) if self.takes_guidance else None,
            pooled_projections=row["text_encoder.pooled"].to(latents.dtype),
            encoder_hidden_states=tokens.to(latents.dtype),
            txt_ids=text_ids,
            img_ids=image_ids,
            return_dict=False,
        )[0]
        return unpack(packed, height, width)

    def modulation_layers(self, denoiser: nn.Module) -> list[str]:
        return [name for name, _ in denoiser.named_modules() if name.endswith(_MODULATION)]

    def modulation_input(self, denoiser: Any, time: Tensor, row: Fields, guidance: float) -> Tensor:
        pooled = row["text_encoder.pooled"]
        # Rounded to the model's type before scaling, as the transformer's own forward does it.
        time = time.to(pooled.dtype)
        scalars = [time, torch.full_like(time, guidance)] if self.takes_guidance else [time]
        return nn.functional.silu(denoiser.time_text_embed(*(1000 * scalar for scalar in scalars), pooled))

    def scheduler(self, steps: int, width: int, height: int) -> Any:
        from diffusers import FlowMatchEulerDiscreteScheduler

        scheduler = FlowMatchEulerDiscreteScheduler.from_config(self.configs["scheduler"])
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=math.log(self.time_shift(width, height)))
        scheduler.set_begin_index(0)
        return scheduler

    def model_time(self, timestep: Tensor, dtype: torch.dtype) -> Tensor:
        return timestep.to(dtype) / 1000

    def shallow(self) -> Self:
        config = self.configs["transformer"]
        return self.with_config(
            "transformer", **{key: min(config[key], 3) for key in ("num_layers", "num_single_layers")}
        )

    def _small_denoiser(self, size: Size, configs: Configs) -> Config:
        heads, head = (8, 64) if size == "mid" else (2, 16)
        depths = {"tiny": {"num_layers": 2, "num_single_layers": 2}, "mid": {"num_layers": 4, "num_single_layers": 8}}
        return {
            "num_attention_heads": heads,
            "attention_head_dim": head,
            "axes_dims_rope": [head // 4, 3 * head // 8, 3 * head // 8],
            "joint_attention_dim": configs["text_encoder_2"]["d_model"],
            "pooled_projection_dim": configs["text_encoder"]["hidden_size"],
            **depths.get(size, {}),
        }


def pack(latents: Tensor) -> Tensor:
    """Each 2x2 patch becomes a token."""
    return nn.functional.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2).contiguous()


def unpack(tokens: Tensor, height: int, width: int) -> Tensor:
    return nn.functional.pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (height // 2, width // 2)).contiguous(), 2)
