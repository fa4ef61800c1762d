"""Anima."""

from trainer.families.anima.model import Anima

FAMILIES = (Anima,)
