"""Stable Diffusion 1.x, 2.x and XL."""

from trainer.families.stable_diffusion.model import StableDiffusion
from trainer.families.stable_diffusion.xl import StableDiffusionXL

FAMILIES = (StableDiffusion, StableDiffusionXL)
