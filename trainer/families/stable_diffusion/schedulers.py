"""The scheduler that draws a model's samples."""

import inspect
from typing import Any

from trainer.families.parts.component import Config, Configs

# diffusers needs scipy or torchsde for these, and the second ignores the picture's seed.
_NEAREST: dict[str, tuple[str, Config]] = {
    "LMSDiscreteScheduler": ("EulerDiscreteScheduler", {}),
    "DPMSolverSDEScheduler": ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
}


def sampling_scheduler(configs: Configs) -> Any:
    """The model's own or, where that cannot run here or on this noise schedule, the nearest that can."""
    import diffusers

    name, config = str(configs["model_index"]["scheduler"][1]), dict(configs["scheduler"])
    name, changes = _NEAREST.get(name, (name, {}))
    if config.get("use_beta_sigmas"):  # needs scipy too
        config["use_beta_sigmas"] = False
    kind: Any = getattr(diffusers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.SchedulerMixin)):
        return diffusers.EulerDiscreteScheduler.from_config(config)
    if config.get("rescale_betas_zero_snr") and "rescale_betas_zero_snr" not in inspect.signature(kind).parameters:
        return diffusers.EulerDiscreteScheduler.from_config(config | {"timestep_spacing": "trailing"})
    return kind.from_config(config | changes)  # type: ignore[attr-defined]
