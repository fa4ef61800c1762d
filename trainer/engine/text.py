"""Running a frozen text encoder by itself, ahead of the denoiser."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.engine.rows import stack
from trainer.families.text import Fields, TextEncoder, TextOptions
from trainer.memory.transport import Transport


@torch.no_grad()
def encode_captions(
    encoder: TextEncoder, module: nn.Module, ids: Sequence[Tensor], options: TextOptions, transport: Transport
) -> list[Fields]:
    """Each caption's fields, on the host."""
    batch = stack([{"ids": caption} for caption in ids], transport)
    fields = encoder.qualified(encoder.encode(module, batch["ids"], options))
    on_host = {key: transport.to_host(value) for key, value in fields.items()}
    return [{key: value[row] for key, value in on_host.items()} for row in range(len(ids))]
