"""An opened model, wherever it came from."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.weights import LazyTensor, Weights

_OLD_VAE_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}


@dataclass(frozen=True)
class Model:
    name: str
    """As the user gave it."""
    family: Family
    weights: Callable[[str], Weights]
    """A component's tensors under diffusers' names. For a hub model, the first call downloads them."""
    tokenizer: Callable[[str], Any]
    """Takes `tokenizer` or `tokenizer_2`."""
    stored_dtype: Callable[[str], torch.dtype | None]
    """The type of a component's files, or None if they are not on this machine. Downloads nothing."""

    def weights_for(self, component: str, module: nn.Module) -> dict[str, LazyTensor]:
        """The tensor for each of an unmodified module's parameters, checked for its shape."""
        stored, found = self.weights(component), {}
        for name, parameter in module.named_parameters():
            tensor = next((stored[spelling] for spelling in _spellings(name) if spelling in stored), None)
            if tensor is None or tensor.shape != tuple(parameter.shape):
                problem = "lacks" if tensor is None else "has the wrong shape for"
                raise BadInput(
                    f"The {component} of {self.name} {problem} {name}.",
                    "Its weights do not match its config. Download it again, or use an unquantised copy.",
                )
            found[name] = tensor
        return found


def _spellings(name: str) -> list[str]:
    """Library versions differ on CLIP's prefix, T5's tied embedding and the VAE's attention."""
    return [
        name,
        f"text_model.{name}",
        name.removeprefix("text_model."),
        name.replace("shared.", "encoder.embed_tokens."),
        re.sub(r"to_(q|k|v|out\.0)", lambda match: _OLD_VAE_NAMES[match[0]], name),
    ]
