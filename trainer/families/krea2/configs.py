"""The dimensions of the published models, so that they can be planned offline and without a token."""

from trainer.families.parts.component import Configs
from trainer.families.parts.language_model import qwen3_vl_config
from trainer.families.parts.qwen_image_vae import QWEN_IMAGE_VAE

RAW, TURBO = "krea/Krea-2-Raw", "krea/Krea-2-Turbo"
PATCH = 2
TEXT_LAYERS = tuple(range(2, 36, 3))


def _krea2(turbo: bool) -> Configs:
    return {
        "model_index": {
            "_class_name": "Krea2Pipeline",
            "is_distilled": turbo,
            "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        },
        "scheduler": {"use_dynamic_shifting": True, "max_image_seq_len": 6400},
        "transformer": {
            "_class_name": "Krea2Transformer2DModel",
            "in_channels": 64,
            "num_layers": 28,
            "num_attention_heads": 48,
            "num_key_value_heads": 12,
            "attention_head_dim": 128,
            "text_hidden_dim": 2560,
            "num_text_layers": len(TEXT_LAYERS),
        },
        "vae": QWEN_IMAGE_VAE,
        "text_encoder": qwen3_vl_config("4B"),
    }


ARCHITECTURES = {"krea2-raw": _krea2(turbo=False), "krea2-turbo": _krea2(turbo=True)}
HUB_IDS = {RAW.lower(): "krea2-raw", TURBO.lower(): "krea2-turbo"}
