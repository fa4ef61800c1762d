"""What a model's files may leave open: whether it is step-distilled, and whether its dimensions are the real ones."""

from contextlib import suppress
from typing import Self

from trainer.errors import BadInput, Failure
from trainer.families.base import Family
from trainer.families.parts.component import Configs
from trainer.families.registry import hub_ids, known_configs, recognise
from trainer.models import folder
from trainer.models.hub import HubRepository


class MayBeDistilled(BadInput):
    @classmethod
    def of(cls, name: object, family: Family) -> Self:
        return cls(
            f"{name} is a {family.label} model, whose files do not tell the base model from the step-distilled one. "
            "The two are trained and sampled differently.",
            "Set base.distilled to true if it draws in a few steps without guidance (often called Turbo), "
            "or to false if it is a base model. For `sample` and `export`, write --base distilled=true.",
        )


def with_distillation_settled(family: Family, name: object, told: bool | None, hub: HubRepository | None) -> Family:
    """`told` is `base.distilled`, and `hub` is where the configs came from. It asks rather than guesses."""
    if told is None and hub and (published := known_configs(hub.repo)):
        told = recognise(published).is_distilled
    if told is None:
        if family.is_distilled is None:
            raise MayBeDistilled.of(name, family)
        return family
    if family.is_distilled != told:
        family = family.with_distilled(told)
    if family.is_distilled != told:
        raise BadInput(f"base.distilled cannot be {str(told).lower()} for {family.title}.", "Remove it.")
    return family


def configs_without_waiting(hub: HubRepository) -> tuple[Configs, tuple[str, ...]]:
    """A well-known model's configs need no network. Where ours are reconstructed, the hub's are tried first.

    Also returns what to tell the user.
    """
    known = known_configs(hub.repo)
    if known is None:
        return folder.read_configs(hub.configs()), ()
    notes = reconstruction_notes(recognise(known), hub_ids()[hub.repo.lower()])
    if notes:
        with suppress(Failure):
            real = folder.read_configs(hub.configs())
            if real.keys() >= known.keys() & set(recognise(known).components):  # Offline, a part may be missing.
                return real, ()
    return known, notes


def reconstruction_notes(family: Family, architecture: str) -> tuple[str, ...]:
    parts = family.reconstructed.get(architecture)
    if parts is None:
        return ()
    return (
        f"The dimensions of {family.title} ({parts}) are reconstructed, not read from its own configs. "
        "Those are used once the hub supplies them; for a single file, name the model's hub id in base.configs.",
    )
