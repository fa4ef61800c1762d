"""What the engine needs to know about a family of models."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from trainer.families.text import Fields, TextEncoder
from trainer.memory.blocks import Block
from trainer.memory.quantisation import check_bitsandbytes_imports
from trainer.objectives import Objective

Config = dict[str, Any]
Configs = dict[str, Config]
"""By component, as in a diffusers folder, and `model_index`."""

Size = Literal["tiny", "narrow", "mid"]
"""`tiny` is the least that works, `narrow` keeps every layer's name, `mid` is large enough to measure."""


@dataclass(frozen=True)
class SamplingDefaults:
    steps: int
    guidance: float


class Family(ABC):
    name: ClassVar[str]
    denoiser: ClassVar[str]
    denoiser_class: ClassVar[str]
    encoders: ClassVar[tuple[TextEncoder, ...]]
    lora_presets: ClassVar[Mapping[str, tuple[str, ...]]]
    default_timesteps: ClassVar[str]
    published_dtype: ClassVar[torch.dtype]
    overflows_fp16: ClassVar[bool] = False
    uses_negative_prompt: ClassVar[bool] = True
    modulation_sources: ClassVar[tuple[str, ...]] = ()
    """The modules that `modulation_input` runs."""
    modulation_encoder: ClassVar[str | None] = None
    """The text encoder whose output it reads."""

    def __init__(self, configs: Configs) -> None:
        self.configs = configs

    @classmethod
    @abstractmethod
    def recognises(cls, configs: Configs) -> bool: ...

    @property
    @abstractmethod
    def title(self) -> str: ...

    @property
    @abstractmethod
    def native_resolution(self) -> int: ...

    @property
    @abstractmethod
    def pixel_multiple(self) -> int:
        """Training pictures' sides are multiples of this."""

    @property
    @abstractmethod
    def objective_type(self) -> type[Objective]: ...

    @property
    @abstractmethod
    def sampling_defaults(self) -> SamplingDefaults: ...

    @abstractmethod
    def objective(self) -> Objective: ...

    @abstractmethod
    def time_shift(self, width: int, height: int) -> float:
        """How far the `shifted` density moves toward noise for pictures of this size."""

    @abstractmethod
    def blocks(self, denoiser: nn.Module) -> list[Block]:
        """The repeated blocks, in the order in which they run."""

    @abstractmethod
    def tune(self, denoiser: nn.Module) -> None:
        """Swaps in faster parts that compute the same thing."""

    @abstractmethod
    def predict(self, denoiser: nn.Module, latents: Tensor, time: Tensor, row: Fields, guidance: float) -> Tensor:
        """`row` holds each encoder's outputs as `encoder.field`, and `size_ids`."""

    @abstractmethod
    def scheduler(self, steps: int, width: int, height: int) -> Any:
        """The stock pipeline's scheduler, with its timesteps set."""

    @abstractmethod
    def shallow(self) -> Self:
        """The same widths with at most three blocks in a row, from which preflight extrapolates."""

    @abstractmethod
    def _small_denoiser(self, size: Size, configs: Configs) -> Config:
        """Overrides that make the denoiser small, given the small encoders' and VAE's configs."""

    def model_time(self, timestep: Tensor, dtype: torch.dtype) -> Tensor:
        """A scheduler's timestep as `predict` takes it."""
        return timestep

    def vae_dtype(self, compute: torch.dtype) -> torch.dtype:
        return torch.float32

    def modulation_layers(self, denoiser: nn.Module) -> list[str]:
        """Linear layers that see no image token, only `modulation_input`."""
        return []

    def modulation_input(self, denoiser: nn.Module, time: Tensor, row: Fields, guidance: float) -> Tensor:
        raise NotImplementedError(f"{self.title} has no modulation layers")

    @property
    def zeros_for_no_negative_prompt(self) -> bool:
        return False

    @property
    def training_caveat(self) -> str | None:
        return None

    @property
    def sample_multiple(self) -> int:
        return self.pixel_multiple

    @property
    def components(self) -> list[str]:
        return [self.denoiser, "vae", *(encoder.name for encoder in self.encoders)]

    @property
    def vae_scale(self) -> int:
        return int(2 ** (len(self.configs["vae"]["block_out_channels"]) - 1))

    def latent_shape(self, width: int, height: int) -> tuple[int, int, int]:
        return self.configs["vae"]["latent_channels"], height // self.vae_scale, width // self.vae_scale

    def build(self, component: str) -> nn.Module:
        """A component with fresh weights, on the default device."""
        import diffusers

        config = copy.deepcopy(self.configs[component])
        for encoder in self.encoders:
            if encoder.name == component:
                return encoder.build(config).eval()
        model_class = getattr(diffusers, self.denoiser_class if component == self.denoiser else "AutoencoderKL")
        return model_class.from_config(config).eval()

    def skeleton(self, component: str) -> nn.Module:
        """A frozen component whose parameters have shapes and no values."""
        check_bitsandbytes_imports()
        with torch.device("meta"):
            return self.build(component).requires_grad_(False)

    def with_config(self, component: str, **changes: Any) -> Self:
        return type(self)({**self.configs, component: {**self.configs[component], **changes}})

    def resized(self, size: Size) -> Self:
        """A small model of this family, for tests, smoke runs and benchmarks."""
        configs = copy.deepcopy(self.configs)
        for index, encoder in enumerate(self.encoders):
            # Widths differ, so that one encoder's output cannot pass for the other's.
            width = (128 if size == "mid" else 16) + 16 * index
            configs[encoder.name].update(encoder.small_config(width, keep_depth=size == "narrow"))
        levels = 2 if size == "tiny" else len(configs["vae"]["block_out_channels"])
        configs["vae"].update(
            block_out_channels=[32 if size == "mid" else 8] * levels,
            down_block_types=["DownEncoderBlock2D"] * levels,
            up_block_types=["UpDecoderBlock2D"] * levels,
            layers_per_block=1,
            norm_num_groups=4,
            sample_size={"tiny": 16, "narrow": 128, "mid": 256}[size],
        )
        configs[self.denoiser].update(self._small_denoiser(size, configs))
        return type(self)(configs)
