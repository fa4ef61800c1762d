"""The dimensions of the published models, so that they can be planned offline and without a token."""

from trainer.families.parts.autoencoder_kl import kl_config
from trainer.families.parts.clip import CLIP_L
from trainer.families.parts.component import Configs

KONTEXT_PIPELINE = "FluxKontextPipeline"
WIDTH = 3072


def _flux(dev: bool, pipeline: str = "FluxPipeline") -> Configs:
    return {
        "model_index": {"_class_name": pipeline, "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"]},
        "scheduler": {"shift": 3.0 if dev else 1.0, "use_dynamic_shifting": dev},
        "transformer": {
            "_class_name": "FluxTransformer2DModel",
            "in_channels": 64,
            "num_layers": 19,
            "num_single_layers": 38,
            "num_attention_heads": 24,
            "attention_head_dim": 128,
            "joint_attention_dim": 4096,
            "pooled_projection_dim": 768,
            "guidance_embeds": dev,
        },
        "vae": kl_config(
            1024, 16, scaling_factor=0.3611, shift_factor=0.1159, use_quant_conv=False, use_post_quant_conv=False
        ),
        "text_encoder": CLIP_L,
        "text_encoder_2": {
            "d_model": 4096,
            "d_ff": 10240,
            "d_kv": 64,
            "num_heads": 64,
            "num_layers": 24,
            "feed_forward_proj": "gated-gelu",
            "vocab_size": 32128,
        },
    }


# Kontext has dev's dimensions. A single file is taken for the first that it fits.
ARCHITECTURES = {
    "flux1-dev": _flux(dev=True),
    "flux1-schnell": _flux(dev=False),
    "flux1-kontext": _flux(dev=True, pipeline=KONTEXT_PIPELINE),
}
HUB_IDS = {
    "black-forest-labs/flux.1-dev": "flux1-dev",
    "black-forest-labs/flux.1-schnell": "flux1-schnell",
    "black-forest-labs/flux.1-kontext-dev": "flux1-kontext",
}
