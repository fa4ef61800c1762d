"""Stable Diffusion 1.x and 2.x, and the UNet that SDXL shares with them."""

import math
import re
from itertools import zip_longest
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from trainer.families.base import Config, Configs, Family, SamplingDefaults, Size
from trainer.families.text import Clip, Fields, TextEncoder
from trainer.memory.blocks import Block
from trainer.memory.replay import attention
from trainer.objectives import Epsilon, Objective, Velocity

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
_FEED_FORWARD = ("ff.net.0.proj", "ff.net.2")
_OBJECTIVES: dict[str, type[Epsilon | Velocity]] = {"epsilon": Epsilon, "v_prediction": Velocity}


class StableDiffusion(Family):
    name = "sd"
    denoiser = "unet"
    denoiser_class = "UNet2DConditionModel"
    encoders: ClassVar[tuple[TextEncoder, ...]] = (Clip("text_encoder", "CLIPTextModel", hidden="normalised"),)
    lora_presets: ClassVar = {
        "default": _ATTENTION,
        "attention": _ATTENTION,
        "attention_mlp": _ATTENTION + _FEED_FORWARD,
        "all_linear": (*_ATTENTION, *_FEED_FORWARD, "proj_in", "proj_out"),
    }
    default_timesteps = "uniform"
    published_dtype = torch.float32
    addition_embed_type: ClassVar[str | None] = None

    @classmethod
    def recognises(cls, configs: Configs) -> bool:
        unet, scheduler = configs.get("unet", {}), configs.get("scheduler", {})
        return (
            unet.get("_class_name") == cls.denoiser_class
            and {"vae", *(encoder.name for encoder in cls.encoders)} <= configs.keys()
            and unet["in_channels"] == configs["vae"]["latent_channels"]
            and unet.get("addition_embed_type") == cls.addition_embed_type
            and not (unet.get("class_embed_type") or unet.get("time_cond_proj_dim"))
            and "beta_schedule" in scheduler
            and scheduler.get("prediction_type", "epsilon") in _OBJECTIVES
        )

    @property
    def title(self) -> str:
        return "SD 2.x" if self.configs["unet"].get("use_linear_projection") else "SD 1.x"

    @property
    def native_resolution(self) -> int:
        unet = self.configs["unet"]
        # Conversions from before diffusers 0.9 state half their size, which the stock pipeline corrects too.
        is_old = re.match(r"0\.[0-8]\.", unet.get("_diffusers_version", ""))
        return max(unet["sample_size"], 64 if is_old else 0) * self.vae_scale

    @property
    def pixel_multiple(self) -> int:
        return self.vae_scale * 2 ** (len(self.configs["unet"]["block_out_channels"]) - 1)

    @property
    def sample_multiple(self) -> int:
        return self.vae_scale

    @property
    def objective_type(self) -> type[Epsilon | Velocity]:
        return _OBJECTIVES[self.configs["scheduler"].get("prediction_type", "epsilon")]

    @property
    def sampling_defaults(self) -> SamplingDefaults:
        return SamplingDefaults(steps=30, guidance=7.5)

    def objective(self) -> Objective:
        from diffusers import DDPMScheduler

        return self.objective_type(DDPMScheduler.from_config(self.configs["scheduler"]).alphas_cumprod.tolist())

    def time_shift(self, width: int, height: int) -> float:
        return math.sqrt(width * height) / self.native_resolution

    def blocks(self, denoiser: Any) -> list[Block]:
        names = {module: name for name, module in denoiser.named_modules()}
        blocks = []
        for stage in (*denoiser.down_blocks, denoiser.mid_block, *denoiser.up_blocks):
            for resnet, transformer in zip_longest(stage.resnets, getattr(stage, "attentions", ())):
                # A 3x3 convolution does several times a linear layer's arithmetic for each value that it saves.
                blocks.append(Block(names[resnet], cost=4 * resnet.out_channels))
                for block in transformer.transformer_blocks if transformer else ():
                    blocks.append(Block(names[block], cost=block.dim, tails=("ff.net.2",)))
        return blocks

    def tune(self, denoiser: Any) -> None:
        denoiser.set_attn_processor(UNetAttention())

    def predict(self, denoiser: nn.Module, latents: Tensor, time: Tensor, row: Fields, guidance: float) -> Tensor:
        tokens = row["text_encoder.tokens"].to(latents.dtype)
        return denoiser(latents, time, encoder_hidden_states=tokens, return_dict=False)[0]

    def scheduler(self, steps: int, width: int, height: int) -> Any:
        import diffusers

        scheduler_class = getattr(diffusers, self.configs["model_index"]["scheduler"][1])
        scheduler = scheduler_class.from_config(self.configs["scheduler"])
        if self.addition_embed_type is None:  # the stock SD pipeline corrects these two in old configs
            corrections = {"steps_offset": 1, "clip_sample": False}
            scheduler.register_to_config(**{key: corrections[key] for key in corrections.keys() & scheduler.config})
        scheduler.set_timesteps(steps)
        return scheduler

    def shallow(self) -> Self:
        depths = self.configs["unet"].get("transformer_layers_per_block", 1)
        if isinstance(depths, int):
            return self
        return self.with_config("unet", transformer_layers_per_block=[min(depth, 3) for depth in depths])

    def _small_denoiser(self, size: Size, configs: Configs) -> Config:
        overrides: Config = {
            "_diffusers_version": "",
            "cross_attention_dim": sum(configs[encoder.name]["hidden_size"] for encoder in self.encoders),
            "norm_num_groups": 8,
            "attention_head_dim": 2,
            "sample_size": {"tiny": 8, "narrow": 16, "mid": 32}[size],
        }
        levels = len(configs["unet"]["block_out_channels"])
        if size == "narrow":
            return {**overrides, "block_out_channels": [16] * levels}
        if size == "mid":
            return {**overrides, "block_out_channels": [64, 128, 256, 256][:levels], "attention_head_dim": 4}
        return {
            **overrides,
            "block_out_channels": [16, 32],
            "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
            "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
            "layers_per_block": 1,
            "transformer_layers_per_block": 1,
        }


class UNetAttention:
    """Plain attention, routed through `replay` so that a checkpointed block can keep its output."""

    def __call__(
        self, attn: Any, hidden_states: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: None = None
    ) -> Tensor:
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        projected = attn.to_q(hidden_states), attn.to_k(context), attn.to_v(context)
        query, key, value = (tensor.unflatten(-1, (attn.heads, -1)) for tensor in projected)
        return attn.to_out[0](attention(query, key, value, dear=encoder_hidden_states is None).flatten(2))
