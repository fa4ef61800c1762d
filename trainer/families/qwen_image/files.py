"""Qwen-Image 2.1 as ComfyUI stores it: under diffusers' names, with two feed-forward layers fused."""

from typing import ClassVar

from trainer.families.files import FileLayout, Outline, count_ending, input_width
from trainer.families.parts.component import Config, OriginalLayer
from trainer.families.parts.language_model import QWEN3_VL_TOKENIZER
from trainer.weights import Weights

_FUSED = ("gate_layer", "proj")


class QwenImageFiles(FileLayout):
    encoder_prefixes: ClassVar = {"text_encoder": ("text_encoders.qwen3vl_8b.transformer.",)}
    separate_files = "Qwen-Image 2.1's are usually qwen_image_2.1_vae_bf16 and qwen3vl_8b_bf16.safetensors."
    tools_read_diffusers_names = True

    @property
    def width(self) -> int:
        config = self.configs["transformer"]
        return config["num_attention_heads"] * config["attention_head_dim"]

    def shown_outline(self, denoiser: Weights) -> Outline | None:
        if "txt_in.text_norm.weight" not in denoiser:
            return None
        return {
            "input channels": input_width(denoiser, "img_in.weight"),
            "width": input_width(denoiser, "txt_in.out_layer.weight"),
            "text width": input_width(denoiser, "txt_in.in_layer.weight"),
            "blocks": count_ending(denoiser, ".img_mlp.out.weight"),
        }

    def outline(self) -> Outline:
        config = self.configs["transformer"]
        return {
            "input channels": config["in_channels"],
            "width": self.width,
            "text width": config["context_in_dim"],
            "blocks": config["num_layers"],
        }

    def free_dimensions(self, shown: Outline) -> Config:
        """Pruned versions have fewer blocks."""
        return {"num_layers": shown["blocks"]}

    def original_layer(self, layer: str) -> OriginalLayer:
        block, _, name = layer.partition(".img_mlp.")
        if name not in _FUSED:
            return OriginalLayer(layer)
        rows = self.width * self.configs["transformer"]["mlp_ratio"]
        start = _FUSED.index(name) * rows
        return OriginalLayer(f"{block}.img_mlp.gate_up", (start, start + rows), 2 * rows)

    def original_tensors(self, name: str) -> list[OriginalLayer]:
        """Some files keep the two layers apart."""
        return [*super().original_tensors(name), OriginalLayer(name)]

    def stock_tokenizer(self, name: str) -> tuple[str, str]:
        return QWEN3_VL_TOKENIZER, ""

    def lora_metadata(self) -> dict[str, str]:
        return {
            "modelspec.architecture": "Qwen-Image-2.1/lora",
            "modelspec.implementation": "https://huggingface.co/Qwen/Qwen-Image-2.1",
            "ss_base_model_version": "qwen_image_21",
        }
