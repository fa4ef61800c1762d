"""What a single file's header tells about its model: the architecture, and what it predicts."""

from collections.abc import Mapping
from pathlib import Path

from trainer.errors import BadInput
from trainer.families import recognise
from trainer.families.base import Configs, Family
from trainer.families.dimensions import ARCHITECTURES, known_configs
from trainer.terminal import warn
from trainer.weights import Weights

Outline = dict[str, int]
"""The few dimensions that tell architectures apart."""

_PREDICTIONS = {"v": "v_prediction", "epsilon": "epsilon"}
_SUPPORTED = "Use a text-to-image Flux.1, SD 1.x, SD 2.x or SDXL checkpoint"


def known_family_of(path: Path, denoiser: Weights, prediction: str | None) -> Family:
    shown = _shown_outline(path, denoiser)
    for name in ARCHITECTURES:
        family = recognise(known_configs(name) or {})
        if family.name == "flux" and "single blocks" in shown:  # pruned versions have fewer blocks
            depths = {"num_layers": shown["double blocks"], "num_single_layers": shown["single blocks"]}
            family = family.with_config("transformer", **depths)
        # SD 2.x comes at 768 px with v-prediction, and at 512 px without.
        if _expected_outline(family) == shown and not (name == "sd21" and prediction == "epsilon"):
            return family
    raise BadInput(
        f"{path} is of no known architecture ({', '.join(f'{name}: {size}' for name, size in shown.items())}).",
        f"{_SUPPORTED}; not an inpainting model or a refiner. For other dimensions, set base.configs.",
    )


def given_family_of(path: Path, denoiser: Weights, configs: Configs) -> Family:
    family, shown = recognise(configs), _shown_outline(path, denoiser)
    expected = _expected_outline(family)
    if different := next((name for name in shown if shown[name] != expected.get(name)), None):
        raise BadInput(
            f"base.configs describes another model than {path} "
            f"({different}: {expected.get(different, 'none')} there, {shown[different]} in the file).",
            "Name the configs of this file's architecture, or remove base.configs.",
        )
    return family


def marked_prediction(path: Path, tensors: Weights, metadata: Mapping[str, str]) -> str | None:
    if "edm_mean" in tensors or "edm_vpred.sigma_max" in tensors:
        raise BadInput(f"{path} was trained with EDM's noise levels, which are not supported.", f"{_SUPPORTED}.")
    if "v_pred" in tensors:  # before the metadata, which merging tools copy from other models
        return "v"
    if (stated := metadata.get("modelspec.prediction_type")) in _PREDICTIONS:
        return stated
    architecture = metadata.get("modelspec.architecture", "")
    return {"stable-diffusion-v2-768-v": "v", "stable-diffusion-v2-512": "epsilon"}.get(architecture)


def with_noise_schedule(path: Path, family: Family, marked: str | None, given: str | None, zero_snr: bool) -> Family:
    if "beta_schedule" not in family.configs["scheduler"]:
        return family
    if given and marked and given != marked:
        warn(f"{path} is marked as predicting {marked}, and base.prediction says {given}. Using {given}.")
    prediction = given or marked
    if prediction is None and family.title == "SD 2.x":
        raise BadInput(
            f"{path} is an SD 2.x model, and does not say whether it predicts epsilon or v.",
            "Set base.prediction: v if it descends from a 768 px model, epsilon if from a 512 px `base` model.",
        )
    if prediction:
        family = family.with_config("scheduler", prediction_type=_PREDICTIONS[prediction])
    if zero_snr and family.configs["scheduler"].get("prediction_type") == "v_prediction":
        euler = "EulerDiscreteScheduler"  # SD 1.x's own scheduler cannot start from pure noise
        family = family.with_config("model_index", scheduler=["diffusers", euler]).with_config(
            "scheduler", _class_name=euler, rescale_betas_zero_snr=True, timestep_spacing="trailing"
        )
    return family


def _shown_outline(path: Path, denoiser: Weights) -> Outline:
    def count(ending: str) -> int:
        return sum(name.endswith(ending) for name in denoiser)

    def inputs(ending: str) -> int:
        matrices = (tensor for name, tensor in denoiser.items() if name.endswith(ending) and len(tensor.shape) > 1)
        return next((tensor.shape[1] for tensor in matrices), 0)

    if count("img_attn.qkv.weight"):
        return {
            "input channels": inputs("img_in.weight"),
            "width": inputs("img_attn.qkv.weight"),
            "text width": inputs("txt_in.weight"),
            "pooled width": inputs("vector_in.in_layer.weight"),
            "double blocks": count("img_attn.qkv.weight"),
            "single blocks": count(".linear1.weight"),
            "guidance inputs": count("guidance_in.in_layer.weight"),
        }
    if "input_blocks.0.0.weight" in denoiser:
        return {
            "input channels": inputs("input_blocks.0.0.weight"),
            "width": inputs("time_embed.0.weight"),
            "text width": inputs("attn2.to_k.weight"),
            "pooled width": inputs("label_emb.0.0.weight"),
            "attention blocks": count("attn2.to_k.weight"),
        }
    if any("lora" in name for name in denoiser):
        raise BadInput(
            f"{path} is a LoRA, not a base model.", "Name its base model, and give it as lora.init or --lora."
        )
    raise BadInput(f"{path} holds no UNet or Flux transformer in the original layout.", f"{_SUPPORTED}, or a folder.")


def _expected_outline(family: Family) -> Outline:
    config = family.configs[family.denoiser]
    if family.name == "flux":
        return {
            "input channels": config["in_channels"],
            "width": config["num_attention_heads"] * config["attention_head_dim"],
            "text width": config["joint_attention_dim"],
            "pooled width": config["pooled_projection_dim"],
            "double blocks": config["num_layers"],
            "single blocks": config["num_single_layers"],
            "guidance inputs": int(bool(config.get("guidance_embeds"))),
        }
    kinds, depths = config["down_block_types"], config.get("transformer_layers_per_block", 1)
    depths = [depths] * len(kinds) if isinstance(depths, int) else depths
    down_and_up = 2 * config.get("layers_per_block", 2) + 1
    attending = sum(depth for depth, kind in zip(depths, kinds, strict=True) if "Attn" in kind)
    return {
        "input channels": config["in_channels"],
        "width": config["block_out_channels"][0],
        "text width": config["cross_attention_dim"],
        "pooled width": config.get("projection_class_embeddings_input_dim") or 0,
        "attention blocks": down_and_up * attending + depths[-1],
    }
