"""The memory that a captioning model takes, from its config alone.

A vision tower's shapes depend on its inputs' values, so it cannot be traced on fake tensors. The weights are counted
on a skeleton by the code that places them. What a batch takes besides is a bound, which a test holds to the allocator.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import GradientCheckpointingLayer

from trainer.captioning.instructions import Instruction
from trainer.captioning.model import VisionLanguageModel
from trainer.captioning.views import blank_views
from trainer.devices.transport import Transport
from trainer.memory import blocks as choose
from trainer.memory.blocks import Block
from trainer.memory.placement import Layout, Sources, parameter_slots
from trainer.memory.skeleton import stored_tensors
from trainer.memory.streaming import SLOTS, padded_bytes
from trainer.preflight.trace.usage import Usage
from trainer.weights import LazyTensor, Weights

_FP32 = 4
# How many tensors a layer holds at once: of its feed-forward width, and of its own width, which norms take to fp32.
_WIDE_TENSORS, _NARROW_TENSORS = 3, 8
_COPIES_OF_SCORES = 4
_SMALLEST_PATCH = 14


@dataclass(frozen=True)
class Blocks:
    vision: list[Block]
    text: list[Block]

    @classmethod
    def of(cls, skeleton: Any) -> "Blocks":
        in_decoder, blocks = set(skeleton.get_decoder().modules()), cls([], [])
        for name, module in skeleton.named_modules():
            is_nested = any(name.startswith(f"{block.name}.") for block in blocks.all)
            if isinstance(module, GradientCheckpointingLayer) and not is_nested:
                (blocks.text if module in in_decoder else blocks.vision).append(Block(name))
        return blocks

    @property
    def all(self) -> list[Block]:
        return self.vision + self.text

    def streamed(self, count: int) -> frozenset[str]:
        """The vision tower's go first: they run once for a batch, and the others once for every token."""
        of_text = max(0, count - len(self.vision))
        return frozenset(choose.streamed(self.vision, count) | choose.streamed(self.text, of_text))


def widened_outside_blocks(sources: Sources, skeleton: nn.Module, dtype: torch.dtype) -> Sources:
    """Keeps the output layer from being compact. It then shares the embedding, and is not expanded for every token."""
    blocks = (skeleton.get_submodule(block.name) for block in Blocks.of(skeleton).all)
    inside = {parameter for block in blocks for parameter in block.parameters()}
    return {tensor: each if tensor in inside else replace(each, dtype=dtype) for tensor, each in sources.items()}


class Sizes:
    def __init__(
        self, model: VisionLanguageModel, layout: Layout, instructions: Sequence[Instruction], weights: Weights | None
    ) -> None:
        """Without `weights`, they are taken to be stored as the config says."""
        skeleton, self._itemsize = model.skeleton(), layout.dtype.itemsize
        self.blocks = Blocks.of(skeleton)
        sources = model.sources(skeleton, weights) if weights else _assumed_sources(skeleton, model.stored_dtype)
        self.stored_bytes = sum(tensor.nbytes for tensor in sources.values())
        sources = widened_outside_blocks(sources, skeleton, layout.dtype)
        slots = parameter_slots(skeleton, sources, self.blocks.all, layout, Transport())
        self._bytes = {
            name: sum(padded_bytes(tensor.nbytes) for tensor in {item.tensor for item in items})
            for name, items in slots.items()
        }
        self._buffers = sum(buffer.nbytes for buffer in skeleton.buffers())
        packed = [item.tensor for items in slots.values() for item in items if item.attribute == "packed"]
        self._expanded = max((each.nbytes // each.dtype.itemsize for each in packed), default=0) * self._itemsize
        longest = max(instructions, key=lambda instruction: len(instruction.opening))
        probes = [model.inputs([view], [longest]) for view in blank_views()]
        tokens = max(probe["input_ids"].shape[1] for probe in probes)
        self._pixels = max(probe["pixel_values"].numel() for probe in probes)
        self._per_picture = self._picture_bytes(model.config, skeleton, tokens, longest.most_tokens)

    def usage(self, batch: int, streamed: frozenset[str], from_disk: bool) -> Usage:
        away = [self._bytes[name] for name in streamed]
        slots = min(SLOTS, len(away)) * max(away, default=0)
        weights = sum(self._bytes.values()) - sum(away) + slots + self._buffers
        activations = batch * self._per_picture + self._expanded
        pixels = batch * self._pixels * _FP32
        return Usage(
            weights + activations,
            {"weights": weights, "activations": activations},
            convolution_bytes=2 * pixels,
            host_bytes=2 * pixels + (0 if from_disk else sum(away)),
        )

    def _picture_bytes(self, config: Any, skeleton: nn.Module, tokens: int, new_tokens: int) -> int:
        text, vision = config.get_text_config(), getattr(config, "vision_config", None)
        heads = text.num_attention_heads
        head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
        cached_width = 2 * (getattr(text, "num_key_value_heads", None) or heads) * head_width
        cache = text.num_hidden_layers * cached_width * (tokens + new_tokens) * self._itemsize
        # A card with no fused kernel for the type holds the attention's scores and their softmax.
        attention = 2 * heads * tokens**2 * _FP32
        reading = tokens * self._layer_bytes(skeleton, self.blocks.text) + attention
        writing = cache + max(reading, _COPIES_OF_SCORES * text.vocab_size * _FP32)
        patch = 3 * getattr(vision, "patch_size", _SMALLEST_PATCH) ** 2 * getattr(vision, "temporal_patch_size", 1)
        looking = self._pixels // patch * self._layer_bytes(skeleton, self.blocks.vision)
        return int(2 * self._pixels * _FP32 + max(looking, writing))

    def _layer_bytes(self, skeleton: nn.Module, blocks: list[Block]) -> int:
        """For each token in a layer."""
        modules = (module for block in blocks for module in skeleton.get_submodule(block.name).modules())
        layers = [module for module in modules if isinstance(module, nn.Linear)]
        wide = max((layer.out_features for layer in layers), default=0)
        narrow = min((layer.in_features for layer in layers), default=0)
        return _WIDE_TENSORS * wide * self._itemsize + _NARROW_TENSORS * narrow * _FP32


def _assumed_sources(skeleton: nn.Module, dtype: torch.dtype) -> Sources:
    return {each: LazyTensor(tuple(each.shape), dtype, each.detach) for each in stored_tensors(skeleton).values()}
