"""Flux.2 klein."""

from trainer.families.flux2.model import Flux2Klein

FAMILIES = (Flux2Klein,)
