"""FLUX 3's text encoder."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from trainer.families.parts.language_model import PaddedLanguageModel
from trainer.families.parts.language_model_prompts import CHAT
from trainer.families.parts.text_encoder import TextOptions

_MULTIPLE = 80
_POSITION_OF_PADDING = 1


@dataclass(frozen=True)
class Flux3Text(PaddedLanguageModel):
    """The model was trained on captions padded to a multiple of 80 tokens, so even a cut one is."""

    masked_fields: ClassVar[tuple[str, ...]] = ("ids", "tokens")

    def padded_length(self, tokens: int, options: TextOptions) -> int:
        return math.ceil(tokens / _MULTIPLE) * _MULTIPLE

    def positions(self, visible: Tensor) -> Tensor:
        return torch.where(visible, torch.arange(visible.shape[1], device=visible.device), _POSITION_OF_PADDING)


ENCODER = Flux3Text(
    "text_encoder",
    "Qwen3VLForConditionalGeneration",
    CHAT,
    layers=(4, 8, 12, 16, 20, 24, 28, 32),
    processor="Qwen3VLProcessor",
)
