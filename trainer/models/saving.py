"""Writing a diffusers pipeline folder, one tensor at a time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.families.text import Clip
from trainer.files import appearing_whole
from trainer.formats.lora_keys import saved_name
from trainer.models.folder import CONFIG_FILES
from trainer.models.model import Model
from trainer.weights import Weights, write_safetensors

_OPTIONAL_PARTS = ("safety_checker", "feature_extractor", "image_encoder")


def save_pipeline(model: Model, folder: Path, changed: Mapping[str, Weights] | None = None) -> None:
    """`changed` replaces tensors, by component and parameter name. The rest are copied from `model`."""
    family = model.family
    encoders = {encoder.name: encoder for encoder in family.encoders}
    index = {**family.configs["model_index"], "vae": ["diffusers", "AutoencoderKL"]}
    index[family.denoiser] = ["diffusers", family.denoiser_class]
    index |= {part: [None, None] for part in _OPTIONAL_PARTS if part in index}
    if index["_class_name"] == "StableDiffusionPipeline":
        index |= {"safety_checker": [None, None], "feature_extractor": [None, None], "requires_safety_checker": False}
    with appearing_whole(folder) as hidden:
        for component in family.components:
            module: Any = family.skeleton(component)
            tensors = {**model.weights_for(component, module), **(changed or {}).get(component, {})}
            if encoder := encoders.get(component):
                tokenizer = model.tokenizer(encoder.tokenizer)
                tokenizer.save_pretrained(hidden / encoder.tokenizer)
                index[encoder.tokenizer] = ["transformers", type(tokenizer).__name__]
                index[component] = ["transformers", encoder.class_name]
                module.config.architectures = [encoder.class_name]
                module.config.save_pretrained(hidden / component)
                if isinstance(encoder, Clip):  # as published, which older programs need
                    tokenizer.backend_tokenizer.model.save(str(hidden / encoder.tokenizer))
                    tensors = {saved_name(family, component, name): tensor for name, tensor in tensors.items()}
            else:
                module.save_config(hidden / component)
            stem = "model" if encoder else "diffusion_pytorch_model"
            write_safetensors(hidden / component / f"{stem}.safetensors", tensors)
        scheduler = {"_class_name": index["scheduler"][1], **family.configs["scheduler"]}
        index.pop("_name_or_path", None)
        for name, config in (("model_index", index), ("scheduler", scheduler)):
            (hidden / CONFIG_FILES[name]).parent.mkdir(exist_ok=True)
            (hidden / CONFIG_FILES[name]).write_text(json.dumps(config, indent=2), encoding="utf-8")
