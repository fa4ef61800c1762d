"""Models with random weights: for smoke runs, measurements and tests."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from trainer.families import recognise
from trainer.families.base import Family, Size
from trainer.families.dimensions import known_configs
from trainer.families.text import T5
from trainer.memory.transport import Transport
from trainer.models.model import Model
from trainer.seeds import derive_seed
from trainer.weights import LazyTensor, Weights


def known_family(architecture: str, size: Size | None = None) -> Family:
    configs = known_configs(architecture)
    if configs is None:
        raise KeyError(architecture)
    return recognise(configs).resized(size) if size else recognise(configs)


def random_model(family: Family, dtype: torch.dtype = torch.float32, device: str = "cpu", seed: int = 0) -> Model:
    """Each tensor is drawn when it is read, and is the same every time."""

    def draw(component: str, name: str, shape: tuple[int, ...]) -> Tensor:
        generator = torch.Generator(device).manual_seed(derive_seed(seed, component, name))
        values = torch.empty(shape, dtype=dtype, device=device)
        if len(shape) == 1:
            centre = 0.0 if name.endswith("bias") else 1.0
            return values.uniform_(centre - 0.05, centre + 0.05, generator=generator)
        bound = 1.0 if "embedding.weight" in name or name == "shared.weight" else math.prod(shape[1:]) ** -0.5
        return values.uniform_(-bound, bound, generator=generator)

    return generated_model(family, lambda component: dtype, draw)


def generated_model(
    family: Family, dtype_of: Callable[[str], torch.dtype], make: Callable[[str, str, tuple[int, ...]], Tensor]
) -> Model:
    """`make(component, name, shape)` supplies each tensor."""

    @cache
    def weights(component: str) -> Weights:
        shapes = {name: tuple(parameter.shape) for name, parameter in family.skeleton(component).named_parameters()}
        return {
            name: LazyTensor(shape, dtype_of(component), partial(make, component, name, shape))
            for name, shape in shapes.items()
        }

    @cache
    def tokenizer(name: str) -> Any:
        encoder = next(encoder for encoder in family.encoders if encoder.tokenizer == name)
        return _letter_tokenizer() if isinstance(encoder, T5) else _byte_tokenizer(family.configs[encoder.name])

    return Model(f"{family.title} with random weights", family, weights, tokenizer, dtype_of)


def _byte_tokenizer(config: dict[str, Any]) -> Any:
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPTokenizer

    symbols = sorted(ByteLevel.alphabet())
    tokens = [*symbols, *(f"{symbol}</w>" for symbol in symbols), "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=config["max_position_embeddings"])


def _letter_tokenizer() -> Any:
    from transformers import T5Tokenizer

    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *map(chr, range(33, 127))]
    return T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512)


def pooled_model(family: Family, dtype: torch.dtype) -> Model:
    """For full sizes: tensors are overlapping views of one random pool, which act like a mapped file."""
    shapes = [tensor.shape for name in family.components for tensor in random_model(family).weights(name).values()]
    spare = 1 << 16
    pool = Transport().host_empty([max(map(math.prod, shapes)) + spare], dtype)
    pool.uniform_(-0.02, 0.02, generator=torch.Generator().manual_seed(0))
    ones = Transport().host_empty([max(shape[0] for shape in shapes)], dtype).fill_(1)

    def view(component: str, name: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) == 1 and not name.endswith("bias"):
            return ones[: shape[0]]
        return pool[derive_seed(component, name) % spare :][: math.prod(shape)].view(shape)

    return generated_model(family, lambda component: dtype, view)
