"""What makes a run this run: everything that decides the weights, apart from how many steps it has."""

import json
from collections.abc import Iterator
from typing import Any

from trainer.data.catalog import Catalog
from trainer.errors import BadInput
from trainer.lora.adapter import Adapter
from trainer.models.model import Model
from trainer.recipe.schema import Recipe
from trainer.run.texts import adapter_fingerprint
from trainer.weights import fingerprint

# Paths are compared by what they hold, so that a run can move to another machine.
_FREE_TO_CHANGE: dict[str, Any] = {
    **dict.fromkeys(("model", "base", "output_dir", "cache_dir", "samples", "logging", "hub", "memory"), True),
    "validation": True,
    "data": {"sources"},
    "prior": {"images"},
    "lora": {"init"},
    "train": {"steps", "save_every", "keep_checkpoints"},
}
_SUBJECTS = "data.sources (the pictures or their captions)"
_PRIORS = "prior.images (the class images)"
_SHAPING_THE_DATA = ("data.", "prior", "validation.", "seed")


def identity_of(recipe: Recipe, model: Model, catalog: Catalog, start: Adapter) -> dict[str, Any]:
    family, pictures = model.family, catalog.fingerprints()
    free = _FREE_TO_CHANGE | ({"lora": True} if recipe.method == "full" else {})
    identity = dict(_flattened(json.loads(recipe.model_dump_json(exclude=free))))
    identity |= {f"model (its {name})": fingerprint(model.weights(name)) for name in family.components}
    # The run's own class images are drawn again from their seeds, and compared once they are all there.
    if not (catalog.missing_priors and recipe.prior and recipe.prior.images is None):
        identity[_PRIORS] = pictures["priors"]
    return identity | {
        "prior": recipe.prior is not None,
        "validation.hold_out": recipe.validation.hold_out if recipe.validation else 0,
        "base.prediction": family.objective_type.__name__,
        "lora.init": adapter_fingerprint(start),
        _SUBJECTS: pictures["subjects"],
    }


def refuse_changes(stored: dict[str, Any], present: dict[str, Any], folder: object) -> None:
    """Keys that only one side has come from another release, or from a section whose presence is itself compared."""
    changed = [key for key in stored if key in present and stored[key] != present[key]]
    # A new resolution or trigger changes the data's digest too.
    if any(key.startswith(_SHAPING_THE_DATA) and key not in (_SUBJECTS, _PRIORS) for key in changed):
        changed = [key for key in changed if key not in (_SUBJECTS, _PRIORS)]
    if changed:
        is_digest = [key.endswith(")") or key == "lora.init" for key in changed]
        lines = [
            key if hidden else f"{key}: was {stored[key]}, is now {present[key]}"
            for key, hidden in zip(changed, is_digest, strict=True)
        ]
        raise BadInput(
            "\n  ".join([f"{folder} holds a run that differs in what is learned:", *lines]),
            "Restore that, or give this recipe a new output_dir. To build on the old LoRA, name it in lora.init.",
        )


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
