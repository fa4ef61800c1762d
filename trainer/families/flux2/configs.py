"""The dimensions of the published models, so that they can be planned offline and without a token."""

from trainer.families.parts.autoencoder_flux2 import FLUX2_VAE
from trainer.families.parts.component import Configs
from trainer.families.parts.language_model import qwen3_config

TEXT_LAYERS = (9, 18, 27)


def _klein(heads: int, double_blocks: int, single_blocks: int, encoder: str, distilled: bool) -> Configs:
    text_encoder = qwen3_config(encoder)
    return {
        "model_index": {
            "_class_name": "Flux2KleinPipeline",
            "is_distilled": distilled,
            "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"],
        },
        "scheduler": {"shift": 3.0, "use_dynamic_shifting": True},
        "transformer": {
            "_class_name": "Flux2Transformer2DModel",
            "in_channels": 128,
            "num_layers": double_blocks,
            "num_single_layers": single_blocks,
            "num_attention_heads": heads,
            "attention_head_dim": 128,
            "joint_attention_dim": len(TEXT_LAYERS) * text_encoder["hidden_size"],
            "guidance_embeds": False,
        },
        "vae": FLUX2_VAE,
        "text_encoder": text_encoder,
    }


ARCHITECTURES = {
    "flux2-klein-base-4b": _klein(24, 5, 20, "4B", distilled=False),
    "flux2-klein-base-9b": _klein(32, 8, 24, "8B", distilled=False),
    "flux2-klein-4b": _klein(24, 5, 20, "4B", distilled=True),
    "flux2-klein-9b": _klein(32, 8, 24, "8B", distilled=True),
}
HUB_IDS = {f"black-forest-labs/{name.replace('flux2', 'flux.2')}": name for name in ARCHITECTURES}
