"""What the stock pipelines compute, as the reference for the engine."""

import functools

import numpy as np
import torch
from harness import stock_pipeline
from PIL import Image

pipeline = functools.cache(stock_pipeline)


def is_flux(pipe):
    return hasattr(pipe, "transformer")


def encode_prompt(pipe, caption, max_text_tokens=24):
    """Token embeddings, and the pooled embedding where the family has one."""
    if is_flux(pipe):
        return pipe.encode_prompt(caption, None, max_sequence_length=max_text_tokens)[:2]
    encoded = pipe.encode_prompt(
        prompt=caption, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False
    )
    return encoded[0], encoded[2] if len(encoded) == 4 else None


@torch.no_grad()
def posterior(pipe, path, flip=False):
    pixels = np.array(Image.open(path).convert("RGB"))[:, :: -1 if flip else 1].copy()
    return pipe.vae.encode(pipe.image_processor.preprocess(Image.fromarray(pixels))).latent_dist


def latent(pipe, distribution, draw):
    config = pipe.vae.config
    return (distribution.mean + distribution.std * draw - (config.shift_factor or 0)) * config.scaling_factor
