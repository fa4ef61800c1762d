"""Flux's attention in fewer passes over memory than diffusers takes, with the same result."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.memory.replay import attention


class RotaryTable(nn.Module):
    """Stands in for the position embedding, and computes it only when the picture's shape changes."""

    def __init__(self, embedding: nn.Module) -> None:
        super().__init__()
        self.embedding = embedding
        self.selected: tuple | None = None

    def select(self, text: int, rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns the text's and the image's position ids."""
        if self.selected != (text, rows, columns, device):
            axes = (torch.arange(length, device=device, dtype=torch.float32) for length in (1, rows, columns))
            self.ids = (
                torch.zeros(text, 3, device=device),
                torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).view(-1, 3),
            )
            cos, sin = self.embedding(torch.cat(self.ids))
            self.table = torch.stack([cos[:, None, ::2], sin[:, None, ::2]], dim=-1)
            self.selected = (text, rows, columns, device)
        return self.ids

    def forward(self, ids: Tensor) -> Tensor:
        return self.table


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


def rotate(heads: Tensor, table: Tensor) -> Tensor:
    pairs = heads.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # the compiler fuses real arithmetic, and generates no complex code
        (real, imaginary), (cos, sin) = pairs.unbind(-1), table.unbind(-1)
        turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(table))
    return turned.flatten(-2).to(heads.dtype)
