"""From a recipe's `model` and `base` to a Model."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from trainer.errors import BadInput
from trainer.families import recognise
from trainer.families.dimensions import known_configs
from trainer.files import SAFETENSORS_SUFFIXES
from trainer.models import folder
from trainer.models.hub import HubRepository
from trainer.models.model import Model
from trainer.recipe.schema import Base
from trainer.weights import Weights, commonest_dtype

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PICKLES = (".ckpt", ".pt", ".pth", ".bin")


def open_model(name: str, base: Base | None = None, planning: bool = False) -> Model:
    """Reads configs only. With `planning`, a well-known hub id needs no network."""
    base = base or Base()
    if name.lower().endswith(_PICKLES):
        raise BadInput(f"{name} is a pickle, which can run code when loaded.", "Use the model's .safetensors file.")
    if name.lower().endswith((*SAFETENSORS_SUFFIXES, ".gguf")) and not Path(name).is_dir():
        from trainer.models.single_file import open_single_file

        model = open_single_file(Path(name), base)
    else:
        model = open_pipeline(name, base, planning)
        if base.text_encoder or base.text_encoder_2 or base.configs:
            raise BadInput(
                "base.text_encoder, base.text_encoder_2 and base.configs go with a single-file model.",
                f"Remove them: {name} has its own.",
            )
    if base.prediction:
        model = _with_prediction(model, base.prediction)
    if base.vae:
        from trainer.models.single_file import with_vae

        model = with_vae(model, base.vae)
    return model


def open_pipeline(name: str, base: Base, planning: bool = False) -> Model:
    """A diffusers folder, here or on the hub."""
    root, hub = Path(name), hub_repository(name, base.revision)
    if hub is None:
        configs = folder.read_configs(root)
    else:
        configs = (planning and not base.revision and known_configs(name)) or folder.read_configs(hub.configs())

    @cache
    def weights(component: str) -> Weights:
        return folder.read_weights(hub.weights(component, base.variant) if hub else root / component, base.variant)

    @cache
    def tokenizer(part: str) -> Any:
        return folder.read_tokenizer(hub.tokenizer(part) if hub else root / part)

    def stored_dtype(component: str) -> torch.dtype | None:
        here = hub.on_this_machine() if hub else root
        if here is None or not folder.weight_files(here / component, base.variant):
            return None
        return commonest_dtype(folder.read_weights(here / component, base.variant).values())

    return Model(name, recognise(configs), weights, tokenizer, stored_dtype)


def hub_repository(name: str, revision: str | None = None) -> HubRepository | None:
    """None for a local folder."""
    if Path(name).is_dir():
        return None
    if not _HUB_ID.fullmatch(name) or Path(name).exists():
        raise BadInput(
            f"The model {name} is not a folder, a .safetensors file or a hub id.",
            "Check the path. A hub id looks like black-forest-labs/FLUX.1-dev.",
        )
    return HubRepository(name, revision)


def _with_prediction(model: Model, prediction: str) -> Model:
    if "beta_schedule" not in model.family.configs["scheduler"]:
        raise BadInput(f"base.prediction does not apply to {model.family.title}.", "Remove it.")
    kind = {"v": "v_prediction", "epsilon": "epsilon"}[prediction]
    return replace(model, family=model.family.with_config("scheduler", prediction_type=kind))
