"""Where each diffusers layer lies in the layout of the model's makers, which single files and kohya LoRAs keep."""

import re
from dataclasses import dataclass

from torch import Tensor

from trainer.families.base import Config, Family


@dataclass(frozen=True)
class Place:
    name: str
    rows: tuple[int, int] | None = None
    """The layer's part of an original layer that fuses several, as start and stop."""
    fused_rows: int = 0
    swapped: bool = False
    """The two halves of the output are in the other order."""

    def take(self, original: Tensor) -> Tensor:
        if self.rows:
            return original[slice(*self.rows)]
        return original.roll(len(original) // 2, 0) if self.swapped else original


_UNET_ENDS = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
}
_UNET_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_VAE_LAYERS = {
    "conv_shortcut": "nin_shortcut",
    "group_norm": "norm",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "to_out.0": "proj_out",
}
_FLUX_ENDS = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "proj_out": "final_layer.linear",
    **{
        f"time_text_embed.{embedder}_embedder.linear_{index}": f"{original}_in.{end}_layer"
        for embedder, original in (("timestep", "time"), ("text", "vector"), ("guidance", "guidance"))
        for index, end in ((1, "in"), (2, "out"))
    },
}
_FLUX_BLOCKS = {
    "transformer_blocks": "double_blocks",
    "single_transformer_blocks": "single_blocks",
}
_FLUX_WHOLE = {
    "double_blocks": {
        "norm1.linear": "img_mod.lin",
        "norm1_context.linear": "txt_mod.lin",
        "attn.to_out.0": "img_attn.proj",
        "attn.to_add_out": "txt_attn.proj",
        "attn.norm_q": "img_attn.norm.query_norm",
        "attn.norm_k": "img_attn.norm.key_norm",
        "attn.norm_added_q": "txt_attn.norm.query_norm",
        "attn.norm_added_k": "txt_attn.norm.key_norm",
        "ff.net.0.proj": "img_mlp.0",
        "ff.net.2": "img_mlp.2",
        "ff_context.net.0.proj": "txt_mlp.0",
        "ff_context.net.2": "txt_mlp.2",
    },
    "single_blocks": {
        "norm.linear": "modulation.lin",
        "attn.norm_q": "norm.query_norm",
        "attn.norm_k": "norm.key_norm",
        "proj_out": "linear2",
    },
}
# Each part's rows, in units of the model's width.
_FLUX_FUSED = {
    "double_blocks": {
        "img_attn.qkv": {"attn.to_q": (0, 1), "attn.to_k": (1, 2), "attn.to_v": (2, 3)},
        "txt_attn.qkv": {"attn.add_q_proj": (0, 1), "attn.add_k_proj": (1, 2), "attn.add_v_proj": (2, 3)},
    },
    "single_blocks": {"linear1": {"attn.to_q": (0, 1), "attn.to_k": (1, 2), "attn.to_v": (2, 3), "proj_mlp": (3, 7)}},
}
_OPEN_CLIP_LAYERS = {
    "layer_norm1": "ln_1",
    "layer_norm2": "ln_2",
    "mlp.fc1": "mlp.c_fc",
    "mlp.fc2": "mlp.c_proj",
    "self_attn.out_proj": "attn.out_proj",
}
_OPEN_CLIP_ENDS = {
    "embeddings.token_embedding.weight": "token_embedding.weight",
    "embeddings.position_embedding.weight": "positional_embedding",
    "final_layer_norm.weight": "ln_final.weight",
    "final_layer_norm.bias": "ln_final.bias",
    "text_projection.weight": "text_projection",
}


def denoiser_place(family: Family, layer: str) -> Place:
    config = family.configs[family.denoiser]
    return _flux_place(config, layer) if family.name == "flux" else Place(_unet_name(config, layer))


def vae_name(config: Config, layer: str) -> str:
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


def open_clip_place(config: Config, parameter: str) -> Place:
    """Takes and gives a parameter's name. OpenCLIP stores `text_projection` transposed."""
    parameter = parameter.removeprefix("text_model.")
    match = re.fullmatch(r"encoder\.layers\.(\d+)\.(.+)\.(weight|bias)", parameter)
    if not match:
        return Place(_OPEN_CLIP_ENDS[parameter])
    block, layer, kind = f"transformer.resblocks.{match[1]}", match[2], match[3]
    if layer in _OPEN_CLIP_LAYERS:
        return Place(f"{block}.{_OPEN_CLIP_LAYERS[layer]}.{kind}")
    width = config["hidden_size"]
    start = width * "qkv".index(layer.removeprefix("self_attn.")[0])
    return Place(f"{block}.attn.in_proj_{kind}", (start, start + width), 3 * width)


def _unet_name(config: Config, layer: str) -> str:
    match = re.fullmatch(r"(down|mid|up)_blocks?\.(?:(\d+)\.)?(\w+)\.(\d+)\.(.+)", layer)
    if not match:
        return _UNET_ENDS.get(layer, layer)
    side, level, kind, index, rest = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    attends = int(kind == "attentions")
    rest = _UNET_RESNET[rest] if kind == "resnets" else rest
    if side == "mid":
        return f"middle_block.{2 * index + attends}.{rest}"
    per_level = config.get("layers_per_block", 2) + 1
    if kind == "downsamplers":
        return f"input_blocks.{per_level * (level + 1)}.0.op"
    if kind == "upsamplers":
        position = 2 if "Attn" in config["up_block_types"][level] else 1
        return f"output_blocks.{per_level * (level + 1) - 1}.{position}.conv"
    if side == "down":
        return f"input_blocks.{per_level * level + index + 1}.{attends}.{rest}"
    return f"output_blocks.{per_level * level + index}.{attends}.{rest}"


def _flux_place(config: Config, layer: str) -> Place:
    if layer == "norm_out.linear":
        return Place("final_layer.adaLN_modulation.1", swapped=True)
    if layer in _FLUX_ENDS:
        return Place(_FLUX_ENDS[layer])
    blocks, index, rest = layer.split(".", 2)
    blocks, width = _FLUX_BLOCKS[blocks], config["num_attention_heads"] * config["attention_head_dim"]
    for fused, parts in _FLUX_FUSED[blocks].items():
        if rest in parts:
            (start, stop), (_, end) = parts[rest], max(parts.values())
            return Place(f"{blocks}.{index}.{fused}", (start * width, stop * width), end * width)
    return Place(f"{blocks}.{index}.{_FLUX_WHOLE[blocks][rest]}")
