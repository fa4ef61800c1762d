"""Captions as the denoiser takes them: from the cache, or as token ids for an encoder that stays loaded."""

import threading
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from pathlib import Path

from torch import Tensor

from trainer.engine.build import Changes, encoder_dtype, load_encoder
from trainer.engine.text import encode_captions
from trainer.errors import Failure
from trainer.families.text import Fields, TextEncoder, TextOptions
from trainer.lora.adapter import Adapter
from trainer.memory.settings import Settings
from trainer.memory.transport import Transport
from trainer.models.model import Model
from trainer.run.cache import TensorCache
from trainer.run.device import release
from trainer.run.world import World
from trainer.seeds import digest
from trainer.terminal import progress
from trainer.weights import LazyTensor, fingerprint

_ENTRIES_KEPT_IN_RAM = 16


class Texts:
    def __init__(self, model: Model, options: TextOptions, settings: Settings, root: Path, adapter: Adapter) -> None:
        self._model, self._options, self._settings, self._adapter = model, options, settings, adapter
        self._cache = TensorCache(root, "text")
        self._tokenizing = threading.Lock()
        self._identity = cache(self._encoder_identity)
        self._key = cache(self._entry_key)
        self._read = lru_cache(_ENTRIES_KEPT_IN_RAM)(self._cache.read)

    def encode(
        self, encoders: Sequence[TextEncoder], captions: Sequence[str], transport: Transport, world: World, verify: bool
    ) -> None:
        """Caches what is missing, one encoder at a time. With nothing missing, nothing is loaded."""
        for encoder in encoders:
            by_key = {self._key(encoder, caption): caption for caption in captions}

            def find_missing(keys: Collection[str] = by_key) -> list[str]:
                self._cache.remove_damaged(keys if verify else ())
                return self._cache.missing(keys)

            missing = world.on_main(find_missing)
            if missing:
                mine = [by_key[key] for key in world.share(missing)]
                world.together(lambda: self._encode_with(encoder, mine, transport))  # noqa: B023
                release(transport.device)

    def fields(self, caption: str, live: Collection[TextEncoder], only: str | None = None) -> Fields:
        fields: Fields = {}
        for encoder in self._model.family.encoders:
            if only in (None, encoder.name):
                is_live = encoder in live
                fields |= (
                    encoder.qualified({"ids": self._ids(encoder, caption)})
                    if is_live
                    else self._read(self._key(encoder, caption))
                )
        return fields

    def _encode_with(self, encoder: TextEncoder, captions: list[str], transport: Transport) -> None:
        if not captions:
            return
        module = load_encoder(self._model, encoder, Changes(start=self._adapter), self._settings, transport)
        size = self._settings.text_batch
        with progress(f"Captions ({encoder.name})", len(captions)) as advance:
            for batch in (captions[start : start + size] for start in range(0, len(captions), size)):
                ids = [self._ids(encoder, caption) for caption in batch]
                for caption, fields in zip(
                    batch, encode_captions(encoder, module, ids, self._options, transport), strict=True
                ):
                    if not all(tensor.isfinite().all() for tensor in fields.values()):
                        raise Failure(
                            f"The {encoder.name} gave non-finite values for {caption[:60]!r}.",
                            "Its weights may be damaged. In fp16, try memory.precision=fp32.",
                        )
                    self._cache.write(self._key(encoder, caption), fields)
                advance(len(batch))

    def _ids(self, encoder: TextEncoder, caption: str) -> Tensor:
        config = self._model.family.configs[encoder.name]
        with self._tokenizing:  # a tokenizer holds its padding settings as state
            return encoder.tokenize(self._model.tokenizer(encoder.tokenizer), caption, config, self._options)

    def _entry_key(self, encoder: TextEncoder, caption: str) -> str:
        return digest(self._identity(encoder), self._ids(encoder, caption).tolist())

    def _encoder_identity(self, encoder: TextEncoder) -> str:
        family = self._model.family
        weights = fingerprint(self._model.weights(encoder.name))
        adapted = adapter_fingerprint({encoder.name: self._adapter.get(encoder.name, {})})
        skip = self._options.clip_skip
        return digest(
            encoder,
            family.configs[encoder.name],
            weights,
            adapted,
            skip,
            encoder_dtype(family, encoder, self._settings),
        )


def adapter_fingerprint(adapter: Adapter) -> str:
    tensors = {
        f"{component}.{layer}.{part}": LazyTensor.of(tensor)
        for component, layers in adapter.items()
        for layer, update in layers.items()
        for part, tensor in vars(update).items()
        if tensor is not None
    }
    return fingerprint(tensors)
