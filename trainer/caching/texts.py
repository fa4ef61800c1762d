"""Captions as the denoiser takes them: from the cache, or as token ids for an encoder that stays loaded."""

import threading
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from pathlib import Path

from torch import Tensor

from trainer.adapters.adapter import Adapter, adapter_fingerprint
from trainer.caching.tensor_cache import TensorCache
from trainer.devices.process_group import ProcessGroup
from trainer.devices.transport import Transport
from trainer.engine.build import Changes, encoder_dtype, load_encoder
from trainer.engine.rows import sharing_passes
from trainer.engine.text import encode_captions
from trainer.errors import Failure
from trainer.events import progress
from trainer.families.parts.component import Fields
from trainer.families.parts.text_encoder import TextEncoder, TextOptions
from trainer.memory.settings import Settings
from trainer.models.model import Model
from trainer.seeds import digest
from trainer.weights import fingerprint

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
        self,
        encoders: Sequence[TextEncoder],
        captions: Sequence[str],
        transport: Transport,
        group: ProcessGroup,
        verify: bool,
    ) -> None:
        """Caches what is missing, one encoder at a time. With nothing missing, nothing is loaded."""
        for encoder in encoders:
            by_key = {self._key(encoder, caption): caption for caption in captions}

            def find_missing(keys: Collection[str] = by_key) -> list[str]:
                if verify:
                    self._cache.remove_damaged(keys)
                return self._cache.missing(keys)

            missing = group.on_main(find_missing)
            if missing:
                mine = [by_key[key] for key in group.share(missing)]
                group.together(lambda: self._encode_with(encoder, mine, transport))  # noqa: B023
                group.device.release()

    def fields(
        self, caption: str, live: Collection[TextEncoder], encoders: Sequence[TextEncoder] | None = None
    ) -> Fields:
        """Of `encoders`, or of all: their cached outputs or, for the `live` ones, their token ids."""
        fields: Fields = {}
        if encoders is None:
            encoders = self._model.family.encoders
        for encoder in encoders:
            if encoder in live:
                fields |= encoder.qualified({"ids": self._ids(encoder, caption)})
            else:
                fields |= self._read(self._key(encoder, caption))
        return fields

    def _encode_with(self, encoder: TextEncoder, captions: list[str], transport: Transport) -> None:
        if not captions:
            return
        module = load_encoder(self._model, encoder, Changes(start=self._adapter), self._settings, transport)
        rows = [encoder.qualified({"ids": self._ids(encoder, caption)}) for caption in captions]
        with progress(f"Captions ({encoder.name})", len(captions)) as advance:
            for batch in sharing_passes(self._model.family, rows, self._settings.text_batch):
                self._write(
                    encoder,
                    [captions[index] for index in batch],
                    encode_captions(encoder, module, [rows[index] for index in batch], self._options, transport),
                )
                advance(len(batch))

    def _write(self, encoder: TextEncoder, captions: list[str], encoded: list[Fields]) -> None:
        for caption, padded in zip(captions, encoded, strict=True):
            fields = encoder.unpadded(padded)
            # The extremes show any NaN or infinity, without a copy of what may be tens of megabytes.
            extremes = (each for tensor in fields.values() if tensor.numel() for each in tensor.aminmax())
            if not all(each.isfinite() for each in extremes):
                raise Failure(
                    f"The {encoder.name} gave non-finite values for {caption[:60]!r}.",
                    "Its weights may be damaged. In fp16, try memory.precision=fp32.",
                )
            self._cache.write(self._key(encoder, caption), fields)

    def _ids(self, encoder: TextEncoder, caption: str) -> Tensor:
        config = self._model.family.configs[encoder.name]
        with self._tokenizing:  # a tokenizer holds its padding settings as state
            return encoder.caption_ids(self._model.tokenizer, caption, config, self._options)

    def _entry_key(self, encoder: TextEncoder, caption: str) -> str:
        return digest(self._identity(encoder), self._ids(encoder, caption).tolist())

    def _encoder_identity(self, encoder: TextEncoder) -> str:
        family = self._model.family
        weights = fingerprint(self._model.weights(encoder.name))
        adapted = adapter_fingerprint({encoder.name: self._adapter.get(encoder.name, {})})
        options = encoder.output_options(self._options)
        return digest(
            encoder,
            family.configs[encoder.name],
            weights,
            adapted,
            options,
            encoder_dtype(family, encoder, self._settings),
            *((family.configs[each.name], fingerprint(self._model.weights(each.name))) for each in encoder.companions),
        )
