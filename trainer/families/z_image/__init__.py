"""Z-Image and Z-Image Turbo."""

from trainer.families.z_image.model import ZImage

FAMILIES = (ZImage,)
