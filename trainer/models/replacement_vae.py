"""A model with another VAE's weights."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from trainer.errors import BadInput
from trainer.events import warn
from trainer.families.base import Family
from trainer.files import SAFETENSORS_SUFFIXES
from trainer.models import folder
from trainer.models.checkpoint_file import open_checkpoint, renamed, under
from trainer.models.hub import hub_repository
from trainer.models.model import Model
from trainer.weights import Weights, commonest_dtype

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
            tensors = under(open_checkpoint(path)[0], *family.autoencoder.file_prefixes, "")
        else:
            root = hub.configs() if hub else path
            part = "vae" if (root / "vae").is_dir() else ""
            _check_scale(name, root / part / "config.json", family)
            tensors = folder.read_weights(hub.weights(part, None) if hub else root / part, None)
        _check_shape(name, tensors, family)
        return tensors

    @cache
    def weights(component: str) -> Weights:
        return renamed(stored(), family, "vae") if component == "vae" else model.weights(component)

    def stored_dtype(component: str) -> torch.dtype | None:
        if component != "vae":
            return model.stored_dtype(component)
        return None if hub else commonest_dtype(stored().values())

    def stored_forms(component: str) -> dict[str, str]:
        return {} if component == "vae" else model.stored_forms(component)

    if hub is None:
        stored()
    return replace(model, weights=weights, stored_dtype=stored_dtype, stored_forms=stored_forms)


def _check_shape(name: str, tensors: Weights, family: Family) -> None:
    if problem := family.autoencoder.unlike(family.configs["vae"], tensors):
        raise BadInput(f"base.vae ({name}) {problem}.", f"Use a VAE made for {family.title}.")


def _check_scale(name: str, config: Path, family: Family) -> None:
    """Two families' VAEs may have the same shapes, so that only this number hints at a mix-up."""
    if config.is_file():
        own = family.autoencoder.latent_factor(family.configs["vae"])
        given = family.autoencoder.latent_factor(family.configs["vae"] | folder.read_config(config))
        if given != own:
            warn(f"base.vae ({name}) scales latents by {given}, and {family.title} by {own}. Is it for another family?")
