"""Running a frozen text encoder by itself, ahead of the denoiser."""

from collections.abc import Sequence

import torch
from torch import nn

from trainer.devices.transport import Transport
from trainer.engine.rows import stack
from trainer.families.parts.component import Fields
from trainer.families.parts.text_encoder import TextEncoder, TextOptions


@torch.no_grad()
def encode_captions(
    encoder: TextEncoder, module: nn.Module, captions: Sequence[Fields], options: TextOptions, transport: Transport
) -> list[Fields]:
    """From captions' token ids, which must be able to share a pass, to their outputs on the host, still padded."""
    inputs = encoder.own(stack(encoder.padded(captions), transport))
    outputs = inputs | encoder.encode(module, inputs, options)
    on_host = {key: transport.to_host(value) for key, value in outputs.items() if key != "ids"}
    return [encoder.qualified({key: value[row] for key, value in on_host.items()}) for row in range(len(captions))]
