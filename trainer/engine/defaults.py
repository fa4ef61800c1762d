"""Filling in what a recipe leaves to the model's family, and refusing what that family cannot do."""

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.families.text import Clip, TextOptions
from trainer.recipe.schema import Data, Recipe, Samples


def with_defaults(recipe: Recipe, family: Family) -> Recipe:
    _check(recipe, family)
    optimizer, sampling = recipe.optimizer, family.sampling_defaults
    is_prodigy = optimizer.name == "prodigy"
    rate = optimizer.lr or (1.0 if is_prodigy else 1e-4 if recipe.method == "lora" else 2e-6)
    text_decay = optimizer.text_encoder_weight_decay
    return recipe.but(
        data=recipe.data.but(resolution=recipe.data.resolution or family.native_resolution),
        prior=recipe.prior and recipe.prior.but(steps=recipe.prior.steps or sampling.steps),
        lora=recipe.lora.but(alpha=recipe.lora.alpha or float(recipe.lora.rank)),
        train=recipe.train.but(timesteps=recipe.train.timesteps or family.default_timesteps),
        optimizer=optimizer.but(
            lr=rate,
            text_encoder_lr=optimizer.text_encoder_lr or (rate if is_prodigy else rate / 2),
            text_encoder_weight_decay=optimizer.weight_decay if text_decay is None else text_decay,
        ),
        samples=recipe.samples.but(
            steps=recipe.samples.steps or sampling.steps,
            guidance=sampling.guidance if recipe.samples.guidance is None else recipe.samples.guidance,
        ),
    )


def text_options(data: Data) -> TextOptions:
    return TextOptions(data.max_text_tokens, data.clip_chunks, data.clip_skip)


def training_side(data: Data, family: Family) -> int:
    """The side of the largest square bucket."""
    side = max(data.resolution) if isinstance(data.resolution, list) else data.resolution or family.native_resolution
    return side - side % family.pixel_multiple


def sample_size(samples: Samples, data: Data, family: Family) -> tuple[int, int]:
    side = training_side(data, family)
    return parse_size(samples.size, family) if samples.size else (side, side)


def parse_size(text: str, family: Family) -> tuple[int, int]:
    width, height = map(int, text.split("x"))
    if width % family.sample_multiple or height % family.sample_multiple:
        raise BadInput(f"{family.title} cannot draw at {text}.", f"Use multiples of {family.sample_multiple}.")
    return width, height


def _check(recipe: Recipe, family: Family) -> None:
    data = recipe.data
    sides = data.resolution if isinstance(data.resolution, list) else [data.resolution or family.native_resolution]
    if min(sides) < family.pixel_multiple:
        raise BadInput(f"data.resolution is too small for {family.title}.", f"Use {family.pixel_multiple} or more.")
    sample_size(recipe.samples, data, family)
    token_clips = [encoder for encoder in family.encoders if isinstance(encoder, Clip) and encoder.hidden]
    if not token_clips and (data.clip_skip or data.clip_chunks > 1):
        raise BadInput(f"data.clip_skip and data.clip_chunks do not apply to {family.title}.", "Remove them.")
    for encoder in token_clips:
        layers = family.configs[encoder.name]["num_hidden_layers"]
        if (data.clip_skip or 1) > layers:
            raise BadInput(f"data.clip_skip is more than the encoder's {layers} layers.", "1 and 2 are usual.")
    if recipe.samples.negative_prompt and not family.uses_negative_prompt:
        raise BadInput(f"samples.negative_prompt does not apply to {family.title}.", "Remove it.")
    if recipe.method == "full" and recipe.lora.init:
        raise BadInput("lora.init needs `method: lora`.", "To start from a LoRA, merge it: export --format merged.")
    if recipe.optimizer.schedule == "polynomial" and recipe.optimizer.warmup_steps == recipe.train.steps:
        raise BadInput("optimizer.warmup_steps leaves no steps for the polynomial schedule.", "Shorten the warm-up.")
