"""The dimensions of the published models, so that they can be planned offline."""

from trainer.families.parts.component import Config, Configs
from trainer.families.parts.language_model import qwen3_vl_config

BASE = "Qwen/Qwen-Image-2.1"

_INDEX: Config = {"_class_name": "QwenImage21Pipeline", "scheduler": ["diffusers", "FlowMatchEulerDiscreteScheduler"]}
_TURBO_SIGMAS = [1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568]
_NETWORKS: Configs = {
    "transformer": {
        "_class_name": "QwenImage21Transformer2DModel",
        "in_channels": 64,
        "num_layers": 32,
        "num_attention_heads": 32,
        "attention_head_dim": 128,
        "mlp_ratio": 3,
        "context_in_dim": 4096,
    },
    # The widths, and the latents' mean and deviation, are the class's defaults.
    "vae": {
        "_class_name": "AutoencoderKLQwenImage21",
        "z_dim": 64,
        "num_res_blocks": 2,
        "temperal_downsample": [False, True, True, True],
    },
    "text_encoder": qwen3_vl_config("8B"),
}

ARCHITECTURES: dict[str, Configs] = {
    "qwen-image-2.1": {
        "model_index": _INDEX,
        "scheduler": {
            "use_dynamic_shifting": True,
            "base_image_seq_len": 256,
            "base_shift": 0.5,
            "max_image_seq_len": 8192,
            "max_shift": 0.9,
            "shift_terminal": 0.02,
        },
        **_NETWORKS,
    },
    "qwen-image-2.1-turbo": {
        "model_index": _INDEX | {"sample_sigmas": _TURBO_SIGMAS},
        "scheduler": {"shift": 1.0},
        **_NETWORKS,
    },
}
HUB_IDS = {f"qwen/{name}": name for name in ARCHITECTURES}
