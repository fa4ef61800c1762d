"""Sampling with another solver than the model's own, on the model's own noise schedule."""

from typing import Any

from trainer.errors import BadInput
from trainer.families.base import Family
from trainer.families.parts.component import Config
from trainer.objectives import Flow

_DPM = {"algorithm_type": "dpmsolver++", "solver_type": "midpoint", "solver_order": 2, "final_sigmas_type": "zero"}
_SCHEDULERS: dict[str, tuple[str, Config]] = {
    "ddim": ("DDIMScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "dpmpp_2m": ("DPMSolverMultistepScheduler", _DPM),
    "dpmpp_2m_karras": ("DPMSolverMultistepScheduler", _DPM | {"use_karras_sigmas": True}),
    "unipc": ("UniPCMultistepScheduler", {"solver_type": "bh2", "solver_order": 2}),
}
# What the model's own scheduler has set, or left at a default, must not leak into another.
_PLAIN = dict.fromkeys(("clip_sample", "use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"), False)
_FOR_FLOW = ("euler", "dpmpp_2m", "unipc")
# Multistep solvers take the logarithm of the signal's share.
_MOST_FLOW_NOISE = 0.999


def samplers_of(family: Family) -> list[str]:
    if family.objective_type is Flow:
        return list(_FOR_FLOW)
    if family.configs["scheduler"].get("rescale_betas_zero_snr"):
        return [name for name in _SCHEDULERS if name != "heun"]  # diffusers' cannot start from pure noise
    return list(_SCHEDULERS)


def check_sampler(family: Family, sampler: str | None) -> None:
    if sampler and sampler not in samplers_of(family):
        raise BadInput(
            f"The sampler {sampler} does not work with this {family.title}.",
            f"Use one of {', '.join(samplers_of(family))}, or none for the model's own.",
        )


def scheduler_with(family: Family, sampler: str | None, steps: int, width: int, height: int) -> Any:
    """As `Family.scheduler`, which is what None gives."""
    import diffusers

    own, is_flow = family.scheduler(steps, width, height), family.objective_type is Flow
    if sampler is None or (is_flow and sampler == "euler"):
        return own
    name, options = _SCHEDULERS[sampler]
    kind = getattr(diffusers, name)
    if not is_flow:
        scheduler = kind.from_config(own.config, **_PLAIN | options)
        scheduler.set_timesteps(steps)
        return scheduler
    scheduler = kind(prediction_type="flow_prediction", use_flow_sigmas=True, **options)
    scheduler.set_timesteps(steps)
    # With many steps the second level is that high too, and two equal levels give NaN.
    first = max(_MOST_FLOW_NOISE, (1 + own.sigmas[1].item()) / 2)
    scheduler.sigmas, scheduler.timesteps = own.sigmas.clamp(max=first), own.timesteps
    scheduler.set_begin_index(0)
    return scheduler
