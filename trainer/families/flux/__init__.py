"""Flux.1."""

from trainer.families.flux.model import Flux

FAMILIES = (Flux,)
