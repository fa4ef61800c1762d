"""The dimensions of the published model, so that it can be planned offline and without a token."""

from trainer.families.parts.autoencoder_flux2 import FLUX2_VAE
from trainer.families.parts.component import Configs
from trainer.families.parts.language_model import qwen3_vl_config

BASE = "black-forest-labs/flux-3-image-klein-base"
SCHEDULER = {"shift": 6.93}
"""The stock pipeline makes its scheduler in code, and its folder holds none."""

_KLEIN_BASE: Configs = {
    "model_index": {
        "_class_name": "Flux3ModularPipeline",
        "_blocks_class_name": "Flux3AutoBlocks",
        "tokenizer": ["transformers", "Qwen3VLProcessor", {"subfolder": "text_encoder"}],
    },
    "scheduler": SCHEDULER,
    "transformer": {
        "_class_name": "Flux3Transformer2DModel",
        "in_channels": 128,
        "cond_in_channels": 128,
        "num_layers": 5,
        "num_single_layers": 28,
        "num_attention_heads": 24,
        "attention_head_dim": 128,
        "joint_attention_dim": 20480,
        "flow_map": False,
    },
    "vae": FLUX2_VAE,
    "text_encoder": qwen3_vl_config("4B"),
}

ARCHITECTURES = {"flux3-klein-base": _KLEIN_BASE}
HUB_IDS = {BASE: "flux3-klein-base"}
