"""Pictures as the denoiser takes them: a cached latent distribution, or pixels for a VAE that stays loaded."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from trainer.caching.tensor_cache import TensorCache
from trainer.data.catalog import Example
from trainer.data.framing import frame
from trainer.devices.process_group import ProcessGroup
from trainer.devices.transport import Transport
from trainer.engine.vae import Vae
from trainer.errors import Failure
from trainer.events import progress
from trainer.families.parts.component import Fields
from trainer.families.parts.references import reference_fields
from trainer.memory.settings import Settings
from trainer.models.model import Model
from trainer.recipe.schema import Data
from trainer.seeds import digest
from trainer.weights import fingerprint

View = tuple[Example, bool]
"""A picture, and whether it is flipped."""

_BATCHES_DECODED_AHEAD = 4


class Latents:
    def __init__(self, model: Model, data: Data, settings: Settings, root: Path) -> None:
        self._model, self._data, self._settings = model, data, settings
        self._cache = TensorCache(root, "latents")

    def encode(self, views: Sequence[View], transport: Transport, group: ProcessGroup, verify: bool) -> None:
        """Caches the latents that are missing. With none missing, the VAE is not loaded."""
        references = [(reference, flip) for example, flip in views for reference in example.references]
        by_key = {self._key(view): view for view in (*views, *references)}

        def find_missing() -> list[str]:
            if verify:
                self._cache.remove_damaged(by_key)
            return self._cache.missing(by_key)

        if missing := group.on_main(find_missing):
            group.together(lambda: self._encode([by_key[key] for key in group.share(missing)], transport))
            group.device.release()

    def fields(self, view: View, crop: tuple[float, float] | None) -> Fields:
        """With its references, which are flipped and cropped as it is."""
        example, flip = view
        if self._settings.cache_latents:
            return self._cache.read(self._key(view)) | reference_fields(self.means(example.references, flip))
        pixels = [self._framed((reference, flip), crop)["pixels"] for reference in example.references]
        return self._framed(view, crop) | reference_fields(pixels)

    def means(self, references: Sequence[Example], flip: bool = False) -> list[Tensor]:
        """From the cache. Pipelines take a reference's mean, not a draw from its distribution."""
        return [self._cache.read(self._key((reference, flip)))["latent"][0] for reference in references]

    def _encode(self, views: list[View], transport: Transport) -> None:
        if not views:
            return
        vae = Vae.for_training(self._model, "encoder", self._settings, transport)
        with progress("Pictures", len(views)) as advance:
            for batch, framed in self._framed_batches(views):
                latents = transport.to_host(vae.encode(torch.stack([fields.pop("pixels") for fields in framed])))
                for view, latent, rest in zip(batch, latents, framed, strict=True):
                    if not latent.isfinite().all():
                        raise Failure(
                            f"The VAE gave non-finite values for {view[0].name}.",
                            "Its weights may be damaged. Name another with base.vae.",
                        )
                    self._cache.write(self._key(view), {"latent": latent, **rest})
                advance(len(batch))

    def _framed_batches(self, views: list[View]) -> Iterator[tuple[list[View], list[Fields]]]:
        size = self._settings.encode_batch
        buckets = [list(group) for _, group in groupby(sorted(views, key=_bucket), _bucket)]
        batches = [bucket[start : start + size] for bucket in buckets for start in range(0, len(bucket), size)]
        with ThreadPoolExecutor(_BATCHES_DECODED_AHEAD) as pool:
            ahead = {}
            for index, batch in enumerate(batches):
                for later in range(index, min(index + _BATCHES_DECODED_AHEAD, len(batches))):
                    if later not in ahead:
                        ahead[later] = [pool.submit(self._framed, view, None) for view in batches[later]]
                yield batch, [pending.result() for pending in ahead.pop(index)]

    def _framed(self, view: View, crop: tuple[float, float] | None) -> Fields:
        framed = frame(view[0], self._data, view[1], crop)
        fields = {"pixels": torch.from_numpy(framed.pixels)}
        if framed.mask is not None:
            mask = torch.tensor(framed.mask)[None] / 255
            fields["mask"] = torch.nn.functional.avg_pool2d(mask, self._model.family.vae_scale)
        return fields

    def _key(self, view: View) -> str:
        example, flipped = view
        return digest(self._identity, example.digest, example.bucket.width, example.bucket.height, flipped)

    @cached_property
    def _identity(self) -> str:
        family, data = self._model.family, self._data
        arithmetic = family.vae_dtype(self._settings.dtype), self._settings.vae_tiling
        return digest(
            family.configs["vae"],
            fingerprint(self._model.weights("vae")),
            arithmetic,
            data.background,
            data.masked_loss,
        )


def _bucket(view: View) -> tuple[int, int]:
    return view[0].bucket.width, view[0].bucket.height
