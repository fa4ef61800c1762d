"""Command lines of the diffusers DreamBooth scripts, as recipes."""

from trainer.scripts.translation import Translation, translate

__all__ = ["Translation", "translate"]
