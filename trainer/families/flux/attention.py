"""Flux's attention in fewer passes over memory than diffusers takes, with the same result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.families.parts.flow import rotate
from trainer.memory.replay import attention


class RotaryTable(nn.Module):
    """Stands in for the position embedding, and computes it only when the picture's shape changes."""

    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self.embedding = embedding
        self.selected: tuple | None = None

    def select(self, text: int, grids: Sequence[tuple[int, int]], device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns the text's and the pictures' position ids. `grids` has each picture's rows and columns of tokens."""
        if self.selected != (text, grids, device):
            pictures = [_picture_ids(index, *grid, device) for index, grid in enumerate(grids)]
            self.ids = torch.zeros(text, 3, device=device), torch.cat(pictures)
            cos, sin = self.embedding(torch.cat(self.ids))
            self.table = torch.stack([cos[:, None, ::2], sin[:, None, ::2]], dim=-1)
            self.selected = (text, grids, device)
        return self.ids

    def forward(self, ids: Tensor) -> Tensor:
        return self.table


def _picture_ids(index: int, rows: int, columns: int, device: torch.device) -> Tensor:
    spans = ((index, index + 1), (0, rows), (0, columns))
    axes = (torch.arange(*span, device=device, dtype=torch.float32) for span in spans)
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).view(-1, 3)


class JointAttention:
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: None = None,
        image_rotary_emb: Any = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        image, text = hidden_states, encoder_hidden_states

        def heads(layer: nn.Module, tokens: Tensor) -> Tensor:
            return layer(tokens).unflatten(-1, (-1, attn.head_dim))

        query = attn.norm_q(heads(attn.to_q, image))
        key = attn.norm_k(heads(attn.to_k, image))
        value = heads(attn.to_v, image)
        if text is not None:
            query = torch.cat([attn.norm_added_q(heads(attn.add_q_proj, text)), query], dim=1)
            key = torch.cat([attn.norm_added_k(heads(attn.add_k_proj, text)), key], dim=1)
            value = torch.cat([heads(attn.add_v_proj, text), value], dim=1)
        query, key = rotate(query, image_rotary_emb), rotate(key, image_rotary_emb)
        mixed = attention(query, key, value).flatten(2)
        if text is None:
            return mixed
        from_text, from_image = mixed.split([text.shape[1], image.shape[1]], dim=1)
        return attn.to_out[0](from_image), attn.to_add_out(from_text)
