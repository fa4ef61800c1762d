"""Stable Diffusion XL."""

import torch
from torch import Tensor, nn

from trainer.families.base import SamplingDefaults
from trainer.families.parts.autoencoder import Size
from trainer.families.parts.clip import Clip
from trainer.families.parts.component import Config, Configs, Fields
from trainer.families.stable_diffusion.configs import XL_ARCHITECTURES, XL_HUB_IDS
from trainer.families.stable_diffusion.files import XlFiles
from trainer.families.stable_diffusion.jobs import XL_JOBS
from trainer.families.stable_diffusion.model import RAIL_TERMS, StableDiffusion


class StableDiffusionXL(StableDiffusion):
    name = "sdxl"
    label = "SDXL"
    encoders = (
        Clip("text_encoder", "CLIPTextModel", hidden="raw", default_skip=2),
        Clip("text_encoder_2", "CLIPTextModelWithProjection", hidden="raw", pooled=True, default_skip=2),
    )
    architectures, hub_ids, file_layout, jobs = XL_ARCHITECTURES, XL_HUB_IDS, XlFiles, XL_JOBS
    addition_embed_type = "text_time"

    @property
    def title(self) -> str:
        return "SDXL"

    @property
    def licence(self) -> str:
        return f"Open RAIL++-M: {RAIL_TERMS}"

    @property
    def sampling_defaults(self) -> SamplingDefaults:
        return SamplingDefaults(steps=30, guidance=5.0)

    @property
    def zeros_for_no_negative_prompt(self) -> bool:
        return self.configs["model_index"].get("force_zeros_for_empty_prompt", True)

    def framing_fields(self, original: tuple[int, int], top_left: tuple[int, int], size: tuple[int, int]) -> Fields:
        return {"size_ids": torch.tensor([*original[::-1], *top_left, *size[::-1]], dtype=torch.float32)}

    def predict(self, denoiser: nn.Module, latents: Tensor, time: Tensor, row: Fields, guidance: float) -> Tensor:
        tokens = torch.cat([row[f"{encoder.name}.tokens"].to(latents.dtype) for encoder in self.encoders], dim=-1)
        added = {"text_embeds": row["text_encoder_2.pooled"].to(latents.dtype), "time_ids": row["size_ids"]}
        return denoiser(latents, time, encoder_hidden_states=tokens, added_cond_kwargs=added, return_dict=False)[0]

    def small_denoiser(self, size: Size, configs: Configs) -> Config:
        overrides = {
            **super().small_denoiser(size, configs),
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": 6 * 8 + configs["text_encoder_2"]["projection_dim"],
        }
        if size == "mid":
            overrides.update(block_out_channels=[96, 192, 384], transformer_layers_per_block=[1, 2, 5])
        return overrides
