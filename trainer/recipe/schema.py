"""Every recipe key. The JSON Schema and the docs' reference are generated from these classes."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from PIL import ImageColor
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

Auto = Literal["auto"]
Probability = Annotated[float, Field(ge=0, lt=1)]
Pixels = Annotated[int, Field(ge=16, le=4096)]
Size = Annotated[str, Field(pattern=r"^[1-9][0-9]{1,3}x[1-9][0-9]{1,3}$")]
Precision = Literal["fp32", "bf16", "fp16"]

LOWEST_PRODIGY_RATE = 0.1


def key(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Base(Section):
    """Details of the base model, for when `model` alone does not settle them."""

    revision: str | None = key(None, "Branch, tag or commit of a hub model.")
    variant: str | None = key(None, "Which weight files to prefer, such as `fp16`.")
    prediction: Literal["epsilon", "v"] | None = key(None, "What an SD or SDXL model predicts, if it does not say.")
    vae: str | None = key(None, "A replacement VAE: hub id, folder or .safetensors file.")
    text_encoder: str | None = key(None, "The CLIP file that goes with a single-file Flux.")
    text_encoder_2: str | None = key(None, "The T5 file that goes with a single-file Flux.")
    configs: str | None = key(None, "Hub id or folder with the configs and tokenizers for a single-file model.")


class Source(Section):
    """A set of pictures. Give `images` or `dataset`."""

    images: Path | None = key(None, "A folder of pictures, with optional captions. Subfolders are read.")
    dataset: str | None = key(None, "For the datasets library: a hub id, a parquet file or a folder.")
    config: str | None = key(None, "The dataset's configuration name.")
    split: str = key("train", "The dataset's split.")
    image_column: str = key("image", "The dataset's column of pictures.")
    caption_column: str | None = key(None, "The column of captions. Default: `text`, `caption` or `prompt`.")
    prompt: str | None = key(None, "The caption for pictures that have none.")
    captions: bool = key(True, "Set to false to ignore captions and use `prompt` for every picture.")
    repeats: PositiveInt = key(1, "How many times each picture appears in an epoch.")
    masks: Path | None = key(None, "A folder of masks named like the pictures, for `data.masked_loss`.")

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.images is None) == (self.dataset is None):
            raise ValueError("a source needs either `images` or `dataset`, not both")
        return self


class Data(Section):
    """The pictures and captions."""

    sources: list[Source] = Field(min_length=1, description="Where the subject's pictures are.")
    resolution: Pixels | Annotated[list[Pixels], Field(min_length=1)] | None = key(
        None, "Buckets keep this side's area. A list trains every picture at each size. Default: the model's own."
    )
    buckets: bool = key(True, "Keep each picture's shape, up to 2:1. False crops everything square.")
    flip: bool = key(False, "Mirror half of the rows.")
    random_crop: bool = key(False, "Crop at a random place, not the centre. Turns the latent cache off.")
    background: str = key("white", "The colour put behind transparent pixels: a name or `#rrggbb`.")
    masked_loss: bool = key(False, "Learn only where the mask file is white or, without one, the picture is opaque.")
    trigger: str | None = key(None, "Put before every subject caption that lacks it.")
    caption_dropout: Probability = key(0.0, "The share of rows trained with an empty caption.")
    shuffle_tags: bool = key(False, "Shuffle the comma-separated parts of each caption.")
    keep_tags: NonNegativeInt = key(0, "How many leading tags stay in place. A leading trigger always does.")
    tag_orders: PositiveInt = key(8, "How many shuffled orders each caption has. All of them are cached.")
    max_text_tokens: Annotated[int, Field(ge=1, le=512)] = key(512, "T5's sequence length.")
    clip_chunks: Annotated[int, Field(ge=1, le=4)] = key(
        1, "SD and SDXL: read captions in this many runs of 75 tokens."
    )
    clip_skip: PositiveInt | None = key(
        None, "SD and SDXL: use CLIP's Nth layer from the end, counted as A1111 does. Default: 1 for SD, 2 for SDXL."
    )

    @field_validator("background")
    @classmethod
    def _is_a_colour(cls, value: str) -> str:
        try:
            ImageColor.getrgb(value)
        except ValueError:
            raise ValueError("must be a colour, such as `white` or `'#808080'`") from None
        return value


class Prior(Section):
    """Prior preservation. Leave the section out for none."""

    prompt: str = Field(min_length=1, description="Describes the class, without the subject's name.")
    images: Path | None = key(None, "Class images; missing ones are generated here. Default: in the output folder.")
    count: PositiveInt = key(100, "How many class images to use.")
    weight: NonNegativeFloat = key(1.0, "The class images' share of the loss, relative to the subject's.")
    steps: PositiveInt | None = key(None, "Denoising steps per generated image. Default: the family's.")


class Lora(Section):
    """The adapter, with `method: lora`."""

    rank: Annotated[int, Field(ge=1, le=1024)] = key(16, "The adapter's rank.")
    alpha: PositiveFloat | None = key(None, "The update is scaled by alpha / rank. Default: the rank.")
    dropout: Probability = key(0.0, "Dropout on the adapter's input.")
    targets: (
        Literal["default", "attention", "attention_mlp", "all_linear"] | Annotated[list[str], Field(min_length=1)]
    ) = key("default", "A preset, or layer names' endings, in which `*` matches anything.")
    blocks: Annotated[list[str], Field(min_length=1)] | None = key(
        None, "Train only inside these, such as `up_blocks.1` or `single_transformer_blocks.7-20`."
    )
    dora: bool = key(False, "Also learn each output's magnitude (DoRA).")
    init: Path | None = key(None, "Start from this LoRA: a file or a run's folder.")

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank


class Train(Section):
    """The loop and the loss."""

    steps: PositiveInt = key(1000, "Optimizer steps.")
    batch_size: Annotated[int, Field(ge=1, le=4096)] = key(
        1, "Subject images per step, over all GPUs. `prior` adds as many class images."
    )
    text_encoder: bool = key(False, "Train the CLIP encoders too. T5 stays frozen.")
    save_every: PositiveInt = key(250, "Steps between checkpoints.")
    keep_checkpoints: PositiveInt | None = key(None, "Keep only the newest N, and the best. Default: all.")
    timesteps: Literal["uniform", "logit_normal", "shifted"] | None = key(
        None, "The density of noise levels. Default: `shifted` for Flux, `uniform` otherwise."
    )
    logit_mean: float = key(0.0, "The mean of the `logit_normal` and `shifted` densities.")
    logit_std: PositiveFloat = key(1.0, "Their standard deviation.")
    min_snr: PositiveFloat | None = key(None, "Gamma of min-SNR loss weighting; 5 is usual.")
    noise_offset: NonNegativeFloat = key(0.0, "Strength of extra noise that is constant over each channel.")
    guidance: NonNegativeFloat = key(1.0, "The guidance that Flux.1-dev is told in training.")
    ema: Annotated[float, Field(gt=0, lt=1)] | None = key(
        None, "Decay of a moving average of the weights, which samples and outputs then use."
    )


class Prodigy(Section):
    """Prodigy's own settings."""

    d_coef: PositiveFloat = key(1.0, "Scales the estimated rate.")
    beta3: Probability | None = key(None, "Decay of the estimate. Default: the square root of the second beta.")
    decouple: bool = key(True, "Decoupled weight decay.")
    bias_correction: bool = key(True, "Adam's bias correction.")
    safeguard_warmup: bool = key(True, "Keeps warm-up from inflating the estimate.")


class Optimizer(Section):
    """The optimizer and its schedule."""

    name: Literal["adamw", "adamw8bit", "prodigy"] = key("adamw8bit", "Which optimizer.")
    lr: PositiveFloat | None = key(None, "Default: 1e-4 for a LoRA, 2e-6 in full, 1 with Prodigy.")
    text_encoder_lr: PositiveFloat | None = key(None, "Default: half of `lr`. Prodigy has one rate for all.")
    schedule: Literal["constant", "linear", "cosine", "cosine_with_restarts", "polynomial"] = key(
        "constant", "How the rate changes after warm-up."
    )
    warmup_steps: NonNegativeInt = key(0, "Steps over which the rate rises from zero.")
    cycles: PositiveInt = key(1, "Cycles of `cosine_with_restarts`.")
    power: PositiveFloat = key(1.0, "The power of `polynomial`.")
    betas: tuple[Probability, Probability] = key((0.9, 0.999), "Adam's betas.")
    eps: PositiveFloat = key(1e-8, "Adam's epsilon.")
    weight_decay: NonNegativeFloat = key(0.01, "Weight decay.")
    text_encoder_weight_decay: NonNegativeFloat | None = key(None, "Default: `weight_decay`.")
    max_grad_norm: NonNegativeFloat = key(1.0, "Clip the gradient to this norm; 0 for no clipping.")
    prodigy: Prodigy = key(Prodigy(), "Prodigy's own settings.")

    @model_validator(mode="after")
    def _rate_suits_the_optimizer(self) -> Self:
        if self.name != "prodigy":
            if self.lr is not None and self.lr >= LOWEST_PRODIGY_RATE:
                raise ValueError(f"lr {self.lr:g} would wreck the weights under AdamW; try 1e-4, or `name: prodigy`")
        elif self.lr is not None and self.lr < LOWEST_PRODIGY_RATE:
            raise ValueError(f"Prodigy multiplies its own estimate by lr, so {self.lr:g} would learn nothing; use 1")
        elif self.text_encoder_lr not in (None, self.lr or 1.0):
            raise ValueError("Prodigy has one rate for all weights; remove text_encoder_lr")
        return self


class Samples(Section):
    """Pictures made at step 0, during the run and at its end."""

    prompts: list[str] = key([], "What to draw. Without prompts there are no samples.")
    every: PositiveInt = key(250, "Steps between samples.")
    count: Annotated[int, Field(ge=1, le=64)] = key(1, "Pictures per prompt.")
    size: Size | None = key(None, "Such as `1024x768`. Default: square, at the training resolution.")
    steps: PositiveInt | None = key(None, "Denoising steps. Default: the family's.")
    guidance: NonNegativeFloat | None = key(None, "Default: the family's.")
    negative_prompt: str | None = key(None, "SD and SDXL only.")
    seed: NonNegativeInt | None = key(None, "The first picture's seed. Default: the run's.")


class Validation(Section):
    """Loss on pictures that are not trained on, at fixed noise. Leave the section out for none."""

    sources: list[Source] = key([], "Pictures kept for validation.")
    hold_out: NonNegativeInt = key(0, "Also take this many pictures out of `data.sources`.")
    every: PositiveInt | None = key(None, "Steps between validations. Default: at every checkpoint.")
    timesteps: Annotated[int, Field(ge=1, le=100)] = key(4, "Noise levels per picture.")

    @model_validator(mode="after")
    def _has_pictures(self) -> Self:
        if not self.sources and not self.hold_out:
            raise ValueError("validation needs `sources` or `hold_out`")
        return self


class Logging(Section):
    """Experiment trackers."""

    trackers: list[Literal["tensorboard", "wandb"]] = key([], "Where else to send losses and samples.")
    project: str = key("fitbooth", "The trackers' project name.")


class Hub(Section):
    """Upload at the end of the run. Leave the section out for none."""

    repo: str | None = key(None, "The repository. Default: the output folder's name, in your account.")
    private: bool = key(True, "Whether the repository is private.")


class Memory(Section):
    """How the run fits. Preflight chooses every key left at `auto`."""

    vram: Auto | PositiveFloat = key("auto", "The card's size in GB. `auto` reads what is free now.")
    card: str = key("auto", "The kind of card that `preflight` plans for. `train` uses the card that it finds.")
    ram: Auto | PositiveFloat = key("auto", "The host's RAM in GB. `auto` reads what is available now.")
    micro_batch: Auto | PositiveInt = key("auto", "Rows per forward pass.")
    checkpointing: Literal["auto", "none", "all"] | NonNegativeInt = key("auto", "Blocks to recompute in backward.")
    keep_attention: Auto | bool = key("auto", "Checkpointed blocks keep their attention output, the dearest part.")
    cache_latents: Auto | bool = key("auto", "Encode pictures once, before training.")
    cache_text: Auto | bool = key("auto", "Encode captions once, before training.")
    precompute_modulation: Auto | bool = key("auto", "Keep Flux's modulation layers off the card.")
    streamed_blocks: Literal["auto", "all"] | NonNegativeInt = key("auto", "Frozen blocks that live on the host.")
    stream_from: Literal["auto", "ram", "disk"] = key("auto", "`disk` reads streamed blocks from the weight files.")
    stream_text_encoder: Auto | bool = key("auto", "Pass frozen text encoders through the card block by block.")
    offload_activations: Auto | bool = key("auto", "Keep checkpointed blocks' inputs on the host.")
    compact_weights: Auto | bool = key("auto", "Under fp32, leave frozen weights in their files' 16 bits.")
    step_in_backward: Auto | bool = key("auto", "`method: full`: update each weight as soon as it has a gradient.")
    shard: Auto | bool = key("auto", "Shard the denoiser over the GPUs with FSDP2.")
    compile: Auto | bool = key("auto", "Compile the repeated blocks.")
    cuda_graphs: Auto | bool = key(
        "auto", "Replay a LoRA's passes from CUDA graphs. Untried on a GPU, so never chosen."
    )
    encode_batch: Auto | PositiveInt = key("auto", "Pictures per VAE pass when caching.")
    text_batch: Auto | PositiveInt = key("auto", "Captions per encoder pass when caching.")
    sample_batch: Auto | PositiveInt = key("auto", "Samples or class images denoised at once.")
    vae_on_cpu: Auto | bool = key("auto", "Run the VAE on the CPU for training images and class images.")
    tile_samples: Auto | bool = key("auto", "Decode samples in tiles. The trained weights do not change.")
    vae_tiling: Auto | bool = key("auto", "Tile the VAE for training images and class images. Changes the numbers.")
    precision: Auto | Precision = key("auto", "The type of the arithmetic. Changes the numbers.")
    quantize: Literal["auto", "none", "int8", "nf4"] = key("auto", "Quantise frozen blocks. Changes the numbers.")
    master_weights: Literal["auto", "fp32", "bf16"] = key(
        "auto", "`method: full`: the trained weights' type. Changes the numbers."
    )


class Recipe(Section):
    """A training run."""

    model: str = Field(min_length=1, description="A hub id, a diffusers folder or one .safetensors file.")
    output_dir: Path = Field(description="The run's folder.")
    cache_dir: Path | None = key(None, "Where encoded pictures and captions go. Default: `cache` in the run's folder.")
    seed: NonNegativeInt = key(0, "Decides every random choice.")
    method: Literal["lora", "full"] = key("lora", "Train an adapter, or the whole denoiser.")
    base: Base = key(Base(), "Details of the base model.")
    data: Data = Field(description="The pictures and captions.")
    prior: Prior | None = key(None, "Prior preservation.")
    lora: Lora = key(Lora(), "The adapter.")
    train: Train = key(Train(), "The loop and the loss.")
    optimizer: Optimizer = key(Optimizer(), "The optimizer and its schedule.")
    samples: Samples = key(Samples(), "Sample pictures.")
    validation: Validation | None = key(None, "Loss on held-out pictures.")
    logging: Logging = key(Logging(), "Experiment trackers.")
    hub: Hub | None = key(None, "Upload to the hub.")
    memory: Memory = key(Memory(), "How the run fits.")

    @property
    def cache_folder(self) -> Path:
        return self.cache_dir or self.output_dir / "cache"

    @property
    def class_folder(self) -> Path:
        return (self.prior and self.prior.images) or self.output_dir / "class_images"

    @property
    def rows_per_step(self) -> int:
        return self.train.batch_size * (2 if self.prior else 1)
