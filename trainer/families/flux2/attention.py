"""Flux.2's attention in fewer passes over memory than diffusers takes, with the same result."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.families.parts.flow import rotate
from trainer.families.parts.flow_positions import rotary_table
from trainer.memory.replay import attention


class JointAttention:
    """Of a double block, where text and picture have projections of their own."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: None = None,
        image_rotary_emb: Any = None,
    ) -> tuple[Tensor, Tensor]:
        image, text = hidden_states, encoder_hidden_states

        def heads(layer: nn.Module, tokens: Tensor) -> Tensor:
            return layer(tokens).unflatten(-1, (-1, attn.head_dim))

        query = torch.cat([attn.norm_added_q(heads(attn.add_q_proj, text)), attn.norm_q(heads(attn.to_q, image))], 1)
        key = torch.cat([attn.norm_added_k(heads(attn.add_k_proj, text)), attn.norm_k(heads(attn.to_k, image))], 1)
        value = torch.cat([heads(attn.add_v_proj, text), heads(attn.to_v, image)], 1)
        table = rotary_table(*image_rotary_emb)
        query, key = rotate(query, table), rotate(key, table)
        from_text, from_image = attention(query, key, value).flatten(2).split([text.shape[1], image.shape[1]], dim=1)
        return attn.to_out[0](from_image), attn.to_add_out(from_text)


class ParallelAttention:
    """Of a single block, where one layer feeds both the attention and the feed-forward network."""

    def __call__(
        self, attn: Any, hidden_states: Tensor, attention_mask: None = None, image_rotary_emb: Any = None
    ) -> Tensor:
        widths = [attn.inner_dim] * 3 + [attn.mlp_hidden_dim] * 2
        *projected, gate, gated = attn.to_qkv_mlp_proj(hidden_states).split(widths, dim=-1)
        query, key, value = (each.unflatten(-1, (-1, attn.head_dim)) for each in projected)
        table = rotary_table(*image_rotary_emb)
        mixed = attention(rotate(attn.norm_q(query), table), rotate(attn.norm_k(key), table), value).flatten(2)
        return attn.to_out(torch.cat([mixed, nn.functional.silu(gate) * gated], dim=-1))
