"""From noise to latents, as the stock pipelines do it."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.engine.networks import Networks
from trainer.engine.rows import size_ids, stack
from trainer.families.base import Family
from trainer.families.text import Fields


@dataclass(frozen=True)
class Sampling:
    width: int
    height: int
    steps: int
    guidance: float
    negative_prompt: str | None = None

    def is_guided(self, family: Family) -> bool:
        """Whether each step also runs without the prompt."""
        return family.uses_negative_prompt and self.guidance > 1

    def encoded_negative(self, family: Family) -> str | None:
        """The negative prompt, if one has to be encoded."""
        uses_zeros = self.negative_prompt is None and family.zeros_for_no_negative_prompt
        return self.negative_prompt or "" if self.is_guided(family) and not uses_zeros else None


@torch.no_grad()
def condition(networks: Networks, prompts: Sequence[Fields], negative: Fields | None, sampling: Sampling) -> Fields:
    """The denoiser's rows: with guidance, a negative one for each prompt, and then the prompts'."""
    transport, size = networks.transport, (sampling.width, sampling.height)
    batch = networks.with_text(stack(prompts, transport))
    if sampling.is_guided(networks.family):
        if negative is None:
            without = {key: torch.zeros_like(value) for key, value in batch.items()}
        else:
            without = networks.with_text(stack([negative] * len(prompts), transport))
        batch = {key: torch.cat([without[key], value]) for key, value in batch.items()}
    rows = len(next(iter(batch.values())))
    return batch | stack([{"size_ids": size_ids(size, (0, 0), size)}] * rows, transport)


@torch.no_grad()
def guided_prediction(networks: Networks, latents: Tensor, time: Tensor, batch: Fields, sampling: Sampling) -> Tensor:
    is_guided = sampling.is_guided(networks.family)
    inputs = torch.cat([latents, latents]) if is_guided else latents
    times = networks.transport.to_device(time).expand(len(inputs))
    prediction = networks.predict(inputs, times, batch, sampling.guidance)
    if not is_guided:
        return prediction
    without, prompted = prediction.chunk(2)
    return without + sampling.guidance * (prompted - without)


@torch.no_grad()
def denoise(
    networks: Networks,
    prompts: Sequence[Fields],
    negative: Fields | None,
    seeds: Sequence[int],
    sampling: Sampling,
    after_step: Callable[[], object] = lambda: None,
) -> Tensor:
    """Returns the latents on the host. Schedulers read values, so preflight traces the two functions above."""
    family, transport = networks.family, networks.transport
    scheduler = family.scheduler(sampling.steps, sampling.width, sampling.height)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    shape = family.latent_shape(sampling.width, sampling.height)
    noise = torch.stack([torch.randn(shape, generator=generator, dtype=networks.dtype) for generator in generators])
    latents = transport.to_device(noise) * getattr(scheduler, "init_noise_sigma", 1)
    batch = condition(networks, prompts, negative, sampling)
    times = [family.model_time(timestep, networks.dtype) for timestep in scheduler.timesteps]
    extra = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
    looked_up = modulations(networks, prompts, times, sampling.guidance)
    for timestep, time, fields in zip(scheduler.timesteps, times, looked_up, strict=True):
        scaled = scheduler.scale_model_input(latents, timestep) if hasattr(scheduler, "scale_model_input") else latents
        prediction = guided_prediction(networks, scaled, time, batch | fields, sampling)
        latents = scheduler.step(prediction, timestep, latents, return_dict=False, **extra)[0].to(networks.dtype)
        after_step()
    return transport.to_host(latents)


def modulations(
    networks: Networks, prompts: Sequence[Fields], times: Sequence[Tensor], guidance: float
) -> Iterator[Fields]:
    """For each time, the prompts' precomputed modulation, if that is in use."""
    if networks.modulation is None:
        yield from ({} for _ in times)
        return
    window = max(1, networks.modulation.window_rows // len(prompts))
    for start in range(0, len(times), window):
        rows = [{**prompt, "time": time} for time in times[start : start + window] for prompt in prompts]
        for table in networks.modulation_table(rows, guidance).split(len(prompts)):
            yield {"modulation": networks.transport.to_device(table)}
