"""A model with another VAE's weights."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.files import SAFETENSORS_SUFFIXES
from trainer.models import folder
from trainer.models.checkpoint_file import open_checkpoint, read_dtype, renamed, under
from trainer.models.model import Model
from trainer.models.opening import hub_repository
from trainer.terminal import warn
from trainer.weights import Weights

VAE_PREFIXES = ("first_stage_model.", "vae.")
_FILES = (*SAFETENSORS_SUFFIXES, ".gguf", ".ckpt", ".pt", ".pth", ".bin")


def with_vae(model: Model, name: str) -> Model:
    """Keeps the model's own VAE config, because the denoiser was trained on latents at that scale.

    A file or folder is checked at once. A hub model is not touched before its weights are needed.
    """
    path, family = Path(name), model.family
    is_file = name.lower().endswith(_FILES) and not path.is_dir()
    hub = None if is_file else hub_repository(name)

    @cache
    def stored() -> Weights:
        if is_file:
            tensors = under(open_checkpoint(path)[0], *VAE_PREFIXES, "")
        else:
            root = hub.configs() if hub else path
            part = "vae" if (root / "vae").is_dir() else ""
            _check_scale(name, root / part / "config.json", family)
            tensors = folder.read_weights(hub.weights(part, None) if hub else root / part, None)
        _check_channels(name, tensors, family)
        return tensors

    @cache
    def weights(component: str) -> Weights:
        return renamed(stored(), family, "vae") if component == "vae" else model.weights(component)

    def stored_dtype(component: str) -> torch.dtype | None:
        if component != "vae":
            return model.stored_dtype(component)
        return None if hub else read_dtype(stored())

    if hub is None:
        stored()
    return replace(model, weights=weights, stored_dtype=stored_dtype)


def _check_channels(name: str, tensors: Weights, family: Family) -> None:
    first, wanted = tensors.get("decoder.conv_in.weight"), family.configs["vae"]["latent_channels"]
    if first is None or len(first.shape) != 4 or "encoder.conv_in.weight" not in tensors:
        raise BadInput(f"base.vae ({name}) holds no VAE with both encoder and decoder.", "Check the name.")
    if first.shape[1] != wanted:
        raise BadInput(
            f"base.vae ({name}) has {first.shape[1]} latent channels, and {family.title} needs {wanted}.",
            f"Use a VAE made for {family.title}.",
        )


def _check_scale(name: str, config: Path, family: Family) -> None:
    """SD's and SDXL's VAEs have the same shapes, so only this number hints at a mix-up."""
    own = family.configs["vae"].get("scaling_factor", 0.18215)
    if config.is_file() and (given := folder.read_config(config).get("scaling_factor", own)) != own:
        warn(f"base.vae ({name}) scales latents by {given}, and {family.title} by {own}. Is it for another family?")
