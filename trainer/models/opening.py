"""From a recipe's `model` and `base` to a Model."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from trainer.errors import BadInput
from trainer.families.registry import recognise
from trainer.files import SAFETENSORS_SUFFIXES
from trainer.models import folder
from trainer.models.hub import hub_repository
from trainer.models.model import Model
from trainer.models.replacement_vae import with_vae
from trainer.models.single_file import open_single_file
from trainer.models.storage import check_config, stored_forms
from trainer.models.variants import configs_without_waiting, with_distillation_settled
from trainer.models.weight_files import IncompleteSave
from trainer.recipe.schema import Base
from trainer.weights import Weights, commonest_dtype

_PICKLES = (".ckpt", ".pt", ".pth", ".bin")


def open_model(name: str, base: Base | None = None, planning: bool = False) -> Model:
    """Reads configs only. With `planning`, a well-known hub id needs no network."""
    base = base or Base()
    if name.lower().endswith(_PICKLES):
        raise BadInput(f"{name} is a pickle, which can run code when loaded.", "Use the model's .safetensors file.")
    if name.lower().endswith((*SAFETENSORS_SUFFIXES, ".gguf")) and not Path(name).is_dir():
        model = open_single_file(Path(name), base)
    else:
        model = open_pipeline(name, base, planning)
        if base.text_encoder or base.text_encoder_2 or base.configs:
            raise BadInput(
                "base.text_encoder, base.text_encoder_2 and base.configs go with a single-file model.",
                f"Remove them: {name} has its own.",
            )
        model = replace(model, family=model.family.with_base(base))
    return with_vae(model, base.vae) if base.vae else model


def open_pipeline(name: str, base: Base, planning: bool = False) -> Model:
    """A diffusers folder, here or on the hub."""
    root, hub = Path(name), hub_repository(name, base.revision)
    notes: tuple[str, ...] = ()
    if hub and planning and not base.revision:
        configs, notes = configs_without_waiting(hub)
    else:
        configs = folder.read_configs(hub.configs() if hub else root)
    for component, config in configs.items():
        if not (component == "vae" and base.vae):
            check_config(f"The {component} of {name}", config)
    family = with_distillation_settled(recognise(configs), name, base.distilled, hub)

    @cache
    def weights(component: str) -> Weights:
        library = family.part(component).library
        place = hub.weights(component, base.variant, library) if hub else root / component
        return folder.read_weights(place, base.variant, library)

    @cache
    def tokenizer(part: str) -> Any:
        place = folder.subfolder(configs, part)
        return folder.read_tokenizer(hub.tokenizer(place) if hub else root / place)

    @cache
    def weights_here(component: str) -> Weights:
        here, library = hub.on_this_machine() if hub else root, family.part(component).library
        try:
            if here is None or folder.weight_files(here / component, base.variant, library) is None:
                return {}
        except IncompleteSave:  # a download that was cut short, or a folder of configs and indexes
            return {}
        return folder.read_weights(here / component, base.variant, library)

    def stored_dtype(component: str) -> torch.dtype | None:
        return commonest_dtype(weights_here(component).values()) if weights_here(component) else None

    return Model(
        name, family, weights, tokenizer, stored_dtype, lambda part: stored_forms(weights_here(part)), notes=notes
    )
