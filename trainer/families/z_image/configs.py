"""The dimensions of the published models, so that they can be planned offline and without a token."""

from trainer.families.parts.autoencoder_kl import kl_config
from trainer.families.parts.component import Configs
from trainer.families.parts.language_model import qwen3_config

BASE, TURBO = "Tongyi-MAI/Z-Image", "Tongyi-MAI/Z-Image-Turbo"
PATCH = 2
PATCH_KEY = "2-1"
"""The first and last layers are kept by the patch's side and its number of frames."""
TOKEN_MULTIPLE = 32
"""A caption and a picture are each filled up to this with a learned token, which is attended to."""


def _z_image(turbo: bool) -> Configs:
    return {
        "model_index": {
            "_class_name": "ZImagePipeline",
            "is_distilled": turbo,
            "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        },
        "scheduler": {"shift": 3.0 if turbo else 6.0, "use_dynamic_shifting": False},
        "transformer": {
            "_class_name": "ZImageTransformer2DModel",
            "in_channels": 16,
            "dim": 3840,
            "n_heads": 30,
            "n_kv_heads": 30,
            "n_layers": 30,
            "n_refiner_layers": 2,
            "cap_feat_dim": 2560,
            "axes_lens": [1536, 512, 512],
        },
        "vae": kl_config(
            1024, 16, scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False
        ),
        "text_encoder": qwen3_config("4B"),
    }


ARCHITECTURES = {"z-image": _z_image(turbo=False), "z-image-turbo": _z_image(turbo=True)}
HUB_IDS = {BASE.lower(): "z-image", TURBO.lower(): "z-image-turbo"}
