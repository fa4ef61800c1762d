"""T5's encoder, run as the stock pipelines run it: padded to full length, with no mask."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.families.parts.component import Config, Fields
from trainer.families.parts.text_encoder import BYTE_VOCABULARY, TextEncoder, TextOptions, has_embedding
from trainer.weights import Weights

TOKENIZER = "google/t5-v1_1-xxl"


@dataclass(frozen=True)
class T5(TextEncoder):
    block_class = "T5Block"

    def length(self, config: Config, options: TextOptions) -> int:
        return options.max_text_tokens

    def capacity(self, config: Config, options: TextOptions) -> int:
        return options.max_text_tokens - 1

    def tokenize(self, tokenizer: Any, caption: str, config: Config, options: TextOptions) -> Tensor:
        ids = tokenizer(caption, padding="max_length", max_length=options.max_text_tokens, truncation=True).input_ids
        return torch.tensor(ids)

    def encode(self, module: nn.Module, inputs: Fields, options: TextOptions) -> Fields:
        return {"tokens": module(inputs["ids"])[0]}

    def output_shapes(self, config: Config, options: TextOptions) -> dict[str, tuple[int, ...]]:
        return {"tokens": (options.max_text_tokens, config["d_model"])}

    def small_config(self, width: int, keep_depth: bool) -> Config:
        sizes = {"d_model": width, "d_ff": 2 * width, "d_kv": width // 2, "num_heads": 2, "num_layers": 3}
        return {**sizes, "vocab_size": BYTE_VOCABULARY}

    def small_tokenizer(self, config: Config) -> Any:
        from transformers import T5Tokenizer

        pieces = ["<pad>", "</s>", "<unk>", "\u2581", *map(chr, range(33, 127))]
        return T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512)

    def unlike(self, config: Config, stored: Weights) -> str | None:
        if has_embedding(stored, ("shared.weight", "embed_tokens.weight"), (config["vocab_size"], config["d_model"])):
            return None
        return f"the {config['d_model']}-wide T5 encoder"

    def spellings(self, name: str) -> list[str]:
        """The embedding is tied, and files hold either of its names."""
        return [name, name.replace("shared.", "encoder.embed_tokens.")]
