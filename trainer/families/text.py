"""The text encoders that the families share, each run as the stock pipelines run it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainer.memory.blocks import Block

Fields = dict[str, Tensor]

BYTE_VOCABULARY = 514
"""The small tokenizers' size: each byte inside a word and at its end, and two special tokens."""


@dataclass(frozen=True)
class TextOptions:
    max_text_tokens: int = 512
    clip_chunks: int = 1
    clip_skip: int | None = None


@dataclass(frozen=True)
class TextEncoder(ABC):
    name: str
    class_name: str

    @property
    def tokenizer(self) -> str:
        return self.name.replace("text_encoder", "tokenizer")

    @property
    @abstractmethod
    def trainable(self) -> bool: ...

    @abstractmethod
    def length(self, config: dict[str, Any], options: TextOptions) -> int:
        """Token ids per caption, padding included."""

    @abstractmethod
    def capacity(self, config: dict[str, Any], options: TextOptions) -> int:
        """The most tokens of a caption that are read."""

    @abstractmethod
    def tokenize(self, tokenizer: Any, caption: str, config: dict[str, Any], options: TextOptions) -> Tensor: ...

    @abstractmethod
    def encode(self, module: nn.Module, ids: Tensor, options: TextOptions) -> Fields: ...

    @abstractmethod
    def output_shapes(self, config: dict[str, Any], options: TextOptions) -> dict[str, tuple[int, ...]]:
        """What `encode` gives for one caption."""

    @abstractmethod
    def small_config(self, width: int, keep_depth: bool) -> dict[str, Any]: ...

    def build(self, config: dict[str, Any]) -> nn.Module:
        import transformers

        model_class = getattr(transformers, self.class_name)
        # The type is chosen at loading, not by whoever saved the config.
        config = {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}
        return model_class(model_class.config_class.from_dict(config))

    def blocks(self, module: nn.Module) -> list[Block]:
        kinds = ("CLIPEncoderLayer", "T5Block")
        return [Block(name) for name, child in module.named_modules() if type(child).__name__ in kinds]

    def qualified(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {f"{self.name}.{field}": value for field, value in fields.items()}


@dataclass(frozen=True)
class Clip(TextEncoder):
    hidden: Literal["normalised", "raw"] | None = None
    pooled: bool = False
    default_skip: int = 1

    @property
    def trainable(self) -> bool:
        return True

    def build(self, config: dict[str, Any]) -> nn.Module:
        module: Any = super().build(config)
        # No weight file holds this buffer, so it needs its values even in a skeleton.
        positions = torch.arange(config["max_position_embeddings"], device="cpu")[None]
        getattr(module, "text_model", module).embeddings.position_ids = positions
        return module

    def length(self, config: dict[str, Any], options: TextOptions) -> int:
        return config["max_position_embeddings"] * (options.clip_chunks if self.hidden else 1)

    def capacity(self, config: dict[str, Any], options: TextOptions) -> int:
        return (config["max_position_embeddings"] - 2) * (options.clip_chunks if self.hidden else 1)

    def tokenize(self, tokenizer: Any, caption: str, config: dict[str, Any], options: TextOptions) -> Tensor:
        run = config["max_position_embeddings"] - 2
        words = tokenizer(caption, add_special_tokens=False, verbose=False).input_ids
        ids = []
        for start in range(0, self.capacity(config, options), run):
            chunk = words[start : start + run]
            padding = [tokenizer.pad_token_id] * (run - len(chunk))
            ids += [tokenizer.bos_token_id, *chunk, tokenizer.eos_token_id, *padding]
        return torch.tensor(ids)

    def encode(self, module: Any, ids: Tensor, options: TextOptions) -> Fields:
        chunks = ids.reshape(-1, module.config.max_position_embeddings)
        output = module(chunks, output_hidden_states=self.hidden is not None)
        fields = {}
        if self.hidden:
            hidden = output.hidden_states[-(options.clip_skip or self.default_skip)]
            if self.hidden == "normalised":
                hidden = getattr(module, "text_model", module).final_layer_norm(hidden)
            fields["tokens"] = hidden.reshape(*ids.shape, -1)
        if self.pooled:
            pooled = output.text_embeds if self._projects else output.pooler_output
            fields["pooled"] = pooled.unflatten(0, (len(ids), -1))[:, 0]
        return fields

    def output_shapes(self, config: dict[str, Any], options: TextOptions) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        if self.hidden:
            shapes["tokens"] = (self.length(config, options), config["hidden_size"])
        if self.pooled:
            shapes["pooled"] = (config["projection_dim" if self._projects else "hidden_size"],)
        return shapes

    def small_config(self, width: int, keep_depth: bool) -> dict[str, Any]:
        return {
            "hidden_size": width,
            "projection_dim": width,
            "intermediate_size": 2 * width,
            "num_attention_heads": 2,
            **({} if keep_depth else {"num_hidden_layers": 3}),
            "vocab_size": BYTE_VOCABULARY,
            "bos_token_id": BYTE_VOCABULARY - 2,
            "eos_token_id": BYTE_VOCABULARY - 1,
        }

    @property
    def _projects(self) -> bool:
        return self.class_name == "CLIPTextModelWithProjection"


@dataclass(frozen=True)
class T5(TextEncoder):
    @property
    def trainable(self) -> bool:
        return False

    def length(self, config: dict[str, Any], options: TextOptions) -> int:
        return options.max_text_tokens

    def capacity(self, config: dict[str, Any], options: TextOptions) -> int:
        return options.max_text_tokens - 1

    def tokenize(self, tokenizer: Any, caption: str, config: dict[str, Any], options: TextOptions) -> Tensor:
        ids = tokenizer(caption, padding="max_length", max_length=options.max_text_tokens, truncation=True).input_ids
        return torch.tensor(ids)

    def encode(self, module: nn.Module, ids: Tensor, options: TextOptions) -> Fields:
        return {"tokens": module(ids)[0]}

    def output_shapes(self, config: dict[str, Any], options: TextOptions) -> dict[str, tuple[int, ...]]:
        return {"tokens": (options.max_text_tokens, config["d_model"])}

    def small_config(self, width: int, keep_depth: bool) -> dict[str, Any]:
        sizes = {"d_model": width, "d_ff": 2 * width, "d_kv": width // 2, "num_heads": 2, "num_layers": 3}
        return {**sizes, "vocab_size": BYTE_VOCABULARY}
