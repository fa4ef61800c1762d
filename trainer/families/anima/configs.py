"""The dimensions of the published models, so that they can be planned offline."""

from trainer.families.parts.component import Configs
from trainer.families.parts.language_model import qwen3_config
from trainer.families.parts.qwen_image_vae import QWEN_IMAGE_VAE

BASE = "circlestone-labs/Anima-Base-v1.0-Diffusers"
PATCH = 2


def _anima(distilled: bool) -> Configs:
    return {
        "model_index": {
            "_class_name": "AnimaModularPipeline",
            "_blocks_class_name": "AnimaAutoBlocks",
            "is_distilled": distilled,
            "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        },
        "scheduler": {"shift": 3.0},
        "transformer": {
            "_class_name": "CosmosTransformer3DModel",
            "in_channels": 16,
            "num_layers": 28,
            "num_attention_heads": 16,
            "attention_head_dim": 128,
            "text_embed_dim": 1024,
            "rope_scale": [1.0, 4.0, 4.0],
            "extra_pos_embed_type": None,
        },
        "vae": QWEN_IMAGE_VAE,
        "text_encoder": qwen3_config("0.6B"),
        "text_conditioner": {"_class_name": "AnimaTextConditioner", "num_layers": 6, "min_sequence_length": 512},
    }


ARCHITECTURES = {"anima": _anima(distilled=False), "anima-turbo": _anima(distilled=True)}
HUB_IDS = {BASE.lower(): "anima"}
