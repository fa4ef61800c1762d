"""FLUX 3 klein base."""

from functools import partial
from types import MethodType
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from trainer.adapters.targets import presets
from trainer.errors import BadInput
from trainer.families.base import SamplingDefaults
from trainer.families.files import SingleFile
from trainer.families.flux3.configs import ARCHITECTURES, BASE, HUB_IDS, SCHEDULER
from trainer.families.flux3.files import Flux3Files
from trainer.families.flux3.forward import REFERENCES, SelfAttention, forward, joint_block, time_embedding
from trainer.families.flux3.jobs import JOBS
from trainer.families.flux3.text import ENCODER
from trainer.families.parts.autoencoder import Size
from trainer.families.parts.autoencoder_flux2 import Flux2Autoencoder
from trainer.families.parts.component import Component, Config, Configs, Fields
from trainer.families.parts.flow import FlowFamily, SwiGlu, pack, unpack
from trainer.families.parts.flow_positions import picture_positions, text_positions
from trainer.families.parts.references import references_in
from trainer.memory.blocks import Block
from trainer.recipe.schema import Base

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
_FEED_FORWARD = ("linear_in", "linear_out")
_POSITION_SCALE = 0.5
_FOR_EDITING = "editing"
"""A key of the configs, which no file has."""


class Flux3Klein(FlowFamily):
    name = "flux3"
    label = "FLUX 3 klein"
    title = "FLUX 3 klein base"
    licence = "FLUX Kommunity License: non-commercial, but its pictures may be sold below US$5M of yearly revenue."
    denoiser_part = Component("transformer", "Flux3Transformer2DModel")
    autoencoder = Flux2Autoencoder()
    encoders = (ENCODER,)
    lora_presets = presets(_ATTENTION, _FEED_FORWARD, (*_ATTENTION, *_FEED_FORWARD, "*_stream_modulations.*.linear"))
    architectures, hub_ids, file_layout, jobs = ARCHITECTURES, HUB_IDS, Flux3Files, JOBS
    reconstructed: ClassVar = dict.fromkeys(ARCHITECTURES, "transformer, text encoder and VAE")
    sampling_defaults = SamplingDefaults(steps=50, guidance=3.5)
    groups_by_caption_length = True
    most_references = 10
    depth_keys = ("num_layers", "num_single_layers")
    modulation_sources = ("timestep_embedder", "early_stream_modulations", "single_stream_modulations")

    def __init__(self, configs: Configs) -> None:
        super().__init__({"scheduler": SCHEDULER, **configs})

    @classmethod
    def recognises(cls, configs: Configs) -> bool:
        is_its_class = configs.get("transformer", {}).get("_class_name") == cls.denoiser_part.class_name
        return is_its_class and {"vae", "text_encoder"} <= configs.keys()

    def with_base(self, base: Base, file: SingleFile | None = None) -> Self:
        if self.configs["transformer"].get("flow_map"):
            raise BadInput(
                "This is the distilled FLUX 3 klein, which takes a second timestep and is not supported.",
                f"Use {BASE}, or the file with `base` in its name. Its LoRAs load on the distilled model too.",
            )
        return super().with_base(base, file)

    def for_editing(self) -> Self:
        return type(self)({**self.configs, _FOR_EDITING: {}})

    @property
    def native_resolution(self) -> int:
        return self.configs["vae"]["sample_size"]

    @property
    def pixel_multiple(self) -> int:
        return self.vae_scale

    def model_time(self, timestep: Tensor, dtype: torch.dtype) -> Tensor:
        return (timestep / 1000).to(dtype)

    def blocks(self, denoiser: Any) -> list[Block]:
        pictures = [f"mode_blocks.{stream}" for stream in denoiser.mode_blocks]
        return [
            Block(f"{stack}.{index}", tails=("attn.to_out.0", "ff.linear_out"))
            for stack in ("txt_mode_blocks", *pictures, "single_transformer_blocks")
            for index in range(len(denoiser.get_submodule(stack)))
        ]

    def tune(self, denoiser: Any) -> None:
        # The stream of reference pictures is an eighth of the weights, and idle without any.
        if _FOR_EDITING not in self.configs:
            for streams in ("x_embedders", "mode_blocks", "early_stream_modulations", "single_stream_modulations"):
                del denoiser.get_submodule(streams)[REFERENCES]
        for joint in denoiser.single_transformer_blocks:
            joint.forward = MethodType(joint_block, joint)
        denoiser.forward = partial(forward, denoiser)
        denoiser.set_attn_processor(SelfAttention())
        for block in self.blocks(denoiser):
            denoiser.get_submodule(block.name).ff.act_fn = SwiGlu()

    def predict(self, denoiser: Any, latents: Tensor, time: Tensor, row: Fields, guidance: float) -> Tensor:
        text, (height, width) = row["text_encoder.tokens"], latents.shape[-2:]
        shown = {}
        if references := references_in(row):
            shown["image_cond_hidden_states"] = torch.cat([pack(each.to(latents.dtype), 1) for each in references], 1)
            shown["image_cond_ids"] = torch.cat([_positions(each, -1 - index) for index, each in enumerate(references)])
        tokens = denoiser(
            hidden_states=pack(latents, patch=1),
            encoder_hidden_states=text.to(latents.dtype),
            timestep=time,
            img_ids=_positions(latents),
            txt_ids=text_positions(text.shape[1], latents.device),
            **shown,
        )[0]
        return unpack(tokens, height, width, patch=1)

    def modulation_layers(self, denoiser: nn.Module) -> list[str]:
        """The text's are told that the time is zero, so theirs is another input."""
        return ["early_stream_modulations.image.linear", "single_stream_modulations.image.linear", "norm_out.linear"]

    def modulation_input(self, denoiser: Any, time: Tensor, row: Fields, guidance: float) -> Tensor:
        # A norm's weight always has the type of the arithmetic.
        return time_embedding(denoiser, time, denoiser.txt_mode_blocks[0].attn.norm_q.weight.dtype)

    def small_denoiser(self, size: Size, configs: Configs) -> Config:
        heads, head = (8, 64) if size == "mid" else (2, 16)
        depths = {"tiny": {"num_layers": 1, "num_single_layers": 2}, "mid": {"num_layers": 4, "num_single_layers": 8}}
        return {
            "num_attention_heads": heads,
            "attention_head_dim": head,
            "axes_dims_rope": [head // 4] * 4,
            "joint_attention_dim": ENCODER.width(configs["text_encoder"]),
            **depths.get(size, {}),
        }


def _positions(latents: Tensor, place: int = 0) -> Tensor:
    positions = picture_positions(latents, place=place)
    positions[:, 1:3].mul_(_POSITION_SCALE)
    return positions
