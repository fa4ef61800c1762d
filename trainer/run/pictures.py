"""Pictures to be drawn, and the two stages that draw them. Samples, class images and `sample` all come through here."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from trainer.engine.networks import Networks
from trainer.engine.sampling import Sampling, denoise
from trainer.engine.vae import Vae
from trainer.errors import Failure
from trainer.files import appearing_whole
from trainer.run.texts import Texts
from trainer.terminal import progress

PNG_KEY = "fitbooth"


@dataclass(frozen=True)
class Picture:
    path: Path
    prompt: str
    seed: int

    def facts(self, sampling: Sampling) -> dict[str, Any]:
        return {"prompt": self.prompt, "seed": self.seed, **asdict(sampling)}


def denoised(
    title: str, networks: Networks, texts: Texts, pictures: Sequence[Picture], sampling: Sampling, batch_size: int
) -> Iterator[tuple[Picture, Tensor]]:
    negative_prompt = sampling.encoded_negative(networks.family)
    negative = None if negative_prompt is None else texts.fields(negative_prompt, networks.encoders)
    batches = [pictures[start : start + batch_size] for start in range(0, len(pictures), batch_size)]
    steps = len(networks.family.scheduler(sampling.steps, sampling.width, sampling.height).timesteps)
    with progress(title, len(batches) * steps) as advance:
        for batch in batches:
            prompts = [texts.fields(picture.prompt, networks.encoders) for picture in batch]
            latents = denoise(networks, prompts, negative, [picture.seed for picture in batch], sampling, advance)
            yield from zip(batch, latents, strict=True)


def save_decoded(vae: Vae, latent: Tensor, path: Path, facts: dict[str, Any]) -> None:
    pixels = vae.decode(latent[None])[0].cpu()
    if not pixels.isfinite().all():
        raise Failure(f"{path.name} came out non-finite.", "In fp16, try bf16 or fp32. The weights may be damaged.")
    text = PngImagePlugin.PngInfo()
    text.add_text(PNG_KEY, json.dumps(facts))
    with appearing_whole(path) as hidden:
        Image.fromarray(pixels.to(torch.uint8).numpy()).save(hidden, "PNG", pnginfo=text)
