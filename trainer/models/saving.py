"""Writing a diffusers pipeline folder, one tensor at a time."""

import json
from collections.abc import Mapping
from pathlib import Path

from trainer.families.parts.component import Config
from trainer.families.parts.text_encoder import TextEncoder
from trainer.files import appearing_whole
from trainer.models.folder import INDEX_FILE, MODULAR_INDEX_FILE, config_files
from trainer.models.model import Model
from trainer.weights import Weights, write_safetensors

_OPTIONAL_PARTS = ("safety_checker", "feature_extractor", "image_encoder")


def save_pipeline(model: Model, folder: Path, changed: Mapping[str, Weights] | None = None) -> None:
    """`changed` replaces tensors, by component and parameter name. The rest are copied from `model`."""
    family = model.family
    index = family.configs["model_index"] | {part.name: [part.library, part.class_name] for part in family.parts()}
    index = family.files.saved_index(index | {part: [None, None] for part in _OPTIONAL_PARTS if part in index})
    with appearing_whole(folder) as hidden:
        for part in family.parts():
            module = family.skeleton(part.name)
            tensors = {
                **part.unread_tensors(model.weights(part.name)),
                **model.weights_for(part.name, module),
                **(changed or {}).get(part.name, {}),
            }
            if isinstance(part, TextEncoder):
                for name in part.tokenizers:
                    tokenizer = model.tokenizer(name)
                    part.save_tokenizer(tokenizer, hidden / name)
                    if name != part.name:
                        index[name] = ["transformers", part.tokenizer_class(tokenizer)]
            part.save_config(module, hidden / part.name)
            saved = {part.saved_name(name): tensor for name, tensor in tensors.items()}
            write_safetensors(hidden / part.name / part.weights_file, saved)
        index.pop("_name_or_path", None)
        configs = {INDEX_FILE: index}
        if "scheduler" in family.configs and "scheduler" in index:
            index["scheduler"] = index["scheduler"][:2]
            configs[config_files()["scheduler"]] = {"_class_name": index["scheduler"][1], **family.configs["scheduler"]}
        if "_blocks_class_name" in index:
            configs[MODULAR_INDEX_FILE] = _modular(index)
        for file, config in configs.items():
            (hidden / file).parent.mkdir(exist_ok=True)
            (hidden / file).write_text(json.dumps(config, indent=2), encoding="utf-8")


def _modular(index: Config) -> Config:
    """Saved components name no repository, so they load from beside it. Any others keep theirs."""
    modular = dict(index)
    for name, entry in index.items():
        match entry:
            case [str(), str()]:
                modular[name] = [*entry, {"pretrained_model_name_or_path": None, "subfolder": name, "type_hint": entry}]
    return modular
