"""Model families. A new one is a `Family` subclass, listed here."""

from trainer.errors import BadInput
from trainer.families.base import Configs, Family
from trainer.families.flux import Flux
from trainer.families.sd import StableDiffusion
from trainer.families.sdxl import StableDiffusionXL

FAMILIES: tuple[type[Family], ...] = (Flux, StableDiffusionXL, StableDiffusion)


def recognise(configs: Configs) -> Family:
    for family in FAMILIES:
        if family.recognises(configs):
            return family(configs)
    raise BadInput(
        f"This model ({configs['model_index'].get('_class_name', 'of no known pipeline')}) is not supported.",
        "Use a text-to-image Flux.1, SD 1.x, SD 2.x or SDXL base model; not an inpainting model or a refiner.",
    )
