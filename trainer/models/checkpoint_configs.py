"""Telling a single file's architecture from its header."""

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.families.files import Outline, SingleFile
from trainer.families.parts.component import Configs
from trainer.families.registry import architectures, known_configs, recognise, supported
from trainer.models.checkpoint_file import under
from trainer.models.variants import MayBeDistilled, reconstruction_notes
from trainer.weights import Weights


def known_family_of(file: SingleFile, distilled: bool | None) -> tuple[Family, tuple[str, ...]]:
    """Also returns what to tell the user. `distilled` chooses between architectures that the file fits alike."""
    fitting: dict[bool | None, tuple[Family, tuple[str, ...]]] = {}
    for architecture, family in _known_families().items():
        if shown := _shown_outline(file, family):
            fitted = family.with_config(family.denoiser, **family.files.free_dimensions(shown))
            if fitted.files.outline() == shown:
                fitting.setdefault(fitted.is_distilled, (fitted, reconstruction_notes(fitted, architecture)))
    if fitting:
        first = next(iter(fitting.values()))
        if len(fitting) > 1 and distilled is None:
            raise MayBeDistilled.of(file.path, first[0])
        return fitting.get(distilled, first)
    dimensions = ", ".join(f"{name}: {size}" for name, size in _any_outline(file).items())
    raise BadInput(
        f"{file.path} is of no known architecture ({dimensions}).",
        f"Use a text-to-image checkpoint ({supported()}); not an inpainting model or a refiner. "
        "For other dimensions, set base.configs.",
    )


def given_family_of(file: SingleFile, configs: Configs) -> Family:
    family = recognise(configs)
    shown, expected = _shown_outline(file, family) or _any_outline(file), family.files.outline()
    if different := next((name for name in shown if shown[name] != expected.get(name)), None):
        raise BadInput(
            f"base.configs describes another model than {file.path} "
            f"({different}: {expected.get(different, 'none')} there, {shown[different]} in the file).",
            "Name the configs of this file's architecture, or remove base.configs.",
        )
    return family


def denoiser_tensors(file: SingleFile, family: Family) -> Weights:
    return under(file.tensors, *family.files.denoiser_prefixes)


def _known_families() -> dict[str, Family]:
    return {name: recognise(known_configs(name) or {}) for name in architectures()}


def _shown_outline(file: SingleFile, family: Family) -> Outline | None:
    return family.files.shown_outline(denoiser_tensors(file, family))


def _any_outline(file: SingleFile) -> Outline:
    for family in _known_families().values():
        if shown := _shown_outline(file, family):
            return shown
    if any("lora" in name for name in file.tensors):
        raise BadInput(
            f"{file.path} is a LoRA, not a base model.", "Name its base model, and give it as lora.init or --lora."
        )
    raise BadInput(
        f"{file.path} holds no denoiser in a layout that is known.",
        f"Use a text-to-image checkpoint ({supported()}), or a diffusers folder.",
    )
