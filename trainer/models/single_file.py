"""A base model as one .safetensors file, the way community checkpoints come."""

from functools import cache
from pathlib import Path
from typing import Any

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.families.dimensions import known_configs
from trainer.families.text import T5, TextEncoder
from trainer.models import folder
from trainer.models.checkpoint_configs import given_family_of, known_family_of, marked_prediction, with_noise_schedule
from trainer.models.checkpoint_file import open_checkpoint, read_dtype, renamed, under
from trainer.models.hub import HubRepository
from trainer.models.model import Model
from trainer.models.opening import hub_repository
from trainer.models.replacement_vae import VAE_PREFIXES, with_vae
from trainer.recipe.schema import Base
from trainer.weights import Weights

__all__ = ["open_single_file", "with_vae"]

_DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "")
_PREFIXES = {
    "vae": VAE_PREFIXES,
    "text_encoder": (
        "cond_stage_model.transformer.",
        "cond_stage_model.model.",
        "conditioner.embedders.0.transformer.",
        "conditioner.embedders.0.model.",
        "text_encoders.clip_l.transformer.",
    ),
    "text_encoder_2": ("conditioner.embedders.1.model.", "text_encoders.t5xxl.transformer."),
}
_EMBEDDINGS = {"T5": ("shared.weight", "embed_tokens.weight"), "CLIP": ("token_embedding.weight",)}
# Neither is gated. SDXL's two tokenizers are also those of SD 1.x and Flux, and of SD 2.x.
_CLIP_TOKENIZERS = "stabilityai/stable-diffusion-xl-base-1.0"
_T5_TOKENIZER = "google/t5-v1_1-xxl"


class _TokenizerAtTop(HubRepository):
    def tokenizer(self, name: str) -> Path:
        return self._download(["config.json", "spiece.model", "tokenizer*.json", "special_tokens_map.json"])


def open_single_file(path: Path, base: Base) -> Model:
    """Reads headers only. With `base.vae`, the caller adds that VAE through `with_vae`."""
    tensors, metadata = open_checkpoint(path)
    denoiser, marked = under(tensors, *_DENOISER_PREFIXES), marked_prediction(path, tensors, metadata)
    hub = hub_repository(base.configs, base.revision) if base.configs else None
    if base.configs is None:
        family = known_family_of(path, denoiser, base.prediction or marked)
    elif hub:
        family = given_family_of(path, denoiser, known_configs(base.configs) or folder.read_configs(hub.configs()))
    else:
        family = given_family_of(path, denoiser, folder.read_configs(Path(base.configs)))
    family = with_noise_schedule(path, family, marked, base.prediction, zero_snr="ztsnr" in tensors)
    stored = {family.denoiser: denoiser, **_other_components(path, tensors, family, base)}

    @cache
    def weights(component: str) -> Weights:
        return renamed(stored[component], family, component)

    @cache
    def tokenizer(name: str) -> Any:
        if base.configs is None:
            return folder.read_tokenizer(_stock_tokenizer(family, name))
        return folder.read_tokenizer(hub.tokenizer(name) if hub else Path(base.configs, name))

    return Model(str(path), family, weights, tokenizer, lambda component: read_dtype(stored[component]))


def _other_components(path: Path, tensors: Weights, family: Family, base: Base) -> dict[str, Weights]:
    if base.text_encoder_2 and "text_encoder_2" not in family.components:
        raise BadInput(f"{family.title} has one text encoder.", "Remove base.text_encoder_2.")
    # A merge may keep a stray key under another layout's prefix.
    stored = {
        name: max((under(tensors, prefix) for prefix in prefixes), key=len)
        for name, prefixes in _PREFIXES.items()
        if name in family.components
    }
    for encoder in family.encoders:
        if name := getattr(base, encoder.name):
            stored[encoder.name] = _separate_encoder(Path(name), family, encoder)
    if missing := [name for name, found in stored.items() if not found and not getattr(base, name)]:
        usual = " Flux's are usually ae, clip_l and t5xxl_fp16.safetensors." if family.name == "flux" else ""
        raise BadInput(
            f"{path} holds no {' and no '.join(missing)}.",
            f"Name the separate files in {', '.join(f'base.{name}' for name in missing)}.{usual}",
        )
    return stored


def _separate_encoder(path: Path, family: Family, encoder: TextEncoder) -> Weights:
    whole = folder.read_weights(path, None) if path.is_dir() else open_checkpoint(path)[0]
    tensors, config = under(whole, *_PREFIXES[encoder.name], ""), family.configs[encoder.name]
    kind, width = ("T5", config["d_model"]) if isinstance(encoder, T5) else ("CLIP", config["hidden_size"])
    shapes = [tensor.shape for name, tensor in tensors.items() if name.endswith(_EMBEDDINGS[kind])]
    if (config["vocab_size"], width) not in shapes:
        raise BadInput(
            f"base.{encoder.name} ({path}) is not the {width}-wide {kind} encoder that {family.title} uses.",
            "Check the path, and that the two encoders' files are not swapped.",
        )
    return tensors


def _stock_tokenizer(family: Family, name: str) -> Path:
    encoder = next(encoder for encoder in family.encoders if encoder.tokenizer == name)
    hub = _TokenizerAtTop(_T5_TOKENIZER) if isinstance(encoder, T5) else HubRepository(_CLIP_TOKENIZERS)
    try:
        # OpenCLIP's pads with another token than CLIP-L's.
        return hub.tokenizer("tokenizer_2" if family.title == "SD 2.x" else name)
    except BadInput as error:
        raise BadInput(
            f"A single file holds no tokenizer. {error.cause}",
            f"Connect to the network once, or set base.configs to a diffusers folder of {family.title}.",
        ) from None
