"""A real AutoencoderKL that needs no training, because its weights are set to pass colours through."""

from typing import Any

import torch
from diffusers import AutoencoderKL

_WIDTH = 8
_ZERO_CHANNEL = 3
_BALLAST = 1000.0
_SILU_IS_LINEAR = 20.0


def pass_through_vae(side: int, halvings: int = 0, **config: Any) -> Any:
    """The latent is the picture's three channels, averaged over squares of 2**halvings pixels."""
    levels = halvings + 1
    vae = AutoencoderKL(
        block_out_channels=[_WIDTH] * levels,
        down_block_types=["DownEncoderBlock2D"] * levels,
        up_block_types=["UpDecoderBlock2D"] * levels,
        latent_channels=3,
        norm_num_groups=1,
        mid_block_add_attention=False,
        use_quant_conv=False,
        use_post_quant_conv=False,
        sample_size=side,
        **config,
    ).requires_grad_(False)
    for parameter in vae.parameters():
        parameter.zero_()  # which makes every residual block the identity
    for half in (vae.encoder, vae.decoder):
        _pass_colours(half)
    for block in vae.encoder.down_blocks[:-1]:
        block.downsamplers[0].conv.weight[:, :, :2, :2] = torch.eye(_WIDTH)[..., None, None] / 4
    for block in vae.decoder.up_blocks[:-1]:
        block.upsamplers[0].conv.weight[:, :, 1, 1] = torch.eye(_WIDTH)
    vae.encoder.conv_out.bias[3:] = -20  # the latent's log variance
    return vae.eval()


def _pass_colours(half: Any) -> None:
    half.conv_in.weight[:3, :, 1, 1] = torch.eye(3)
    # Two huge constant channels fix the variance that the last norm divides by, whatever the picture.
    half.conv_in.bias[-2:] = torch.tensor([_BALLAST, -_BALLAST])
    half.conv_norm_out.weight[:-2] = _BALLAST * (2 / _WIDTH) ** 0.5
    half.conv_norm_out.bias[:-2] = _SILU_IS_LINEAR
    # Subtracting a channel that began as zero undoes that bias, and the mean that the norm took away.
    half.conv_out.weight[:3, :3, 1, 1] = torch.eye(3)
    half.conv_out.weight[:3, _ZERO_CHANNEL, 1, 1] = -1
