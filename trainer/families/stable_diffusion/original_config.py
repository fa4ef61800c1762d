"""The NAME.yaml that A1111 and Forge look for beside a checkpoint, in the format of its makers' training code."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from trainer.errors import BadInput
from trainer.files import read_text

_LARGEST_CONFIG = 1_000_000
_BETAS = {"linear_start": "beta_start", "linear_end": "beta_end"}
_SCALINGS = {"EpsScaling": "epsilon", "VScaling": "v"}


@dataclass(frozen=True)
class OriginalConfig:
    prediction: str | None = None
    zero_terminal_snr: bool | None = None
    betas: dict[str, float] = field(default_factory=dict)
    """Under the keys of diffusers' schedulers."""


def config_beside(checkpoint: Path, is_needed: bool) -> OriginalConfig:
    """Says nothing if there is none, or if the file of that name is something else, such as a recipe."""
    path = next(filter(Path.is_file, map(checkpoint.with_suffix, (".yaml", ".yml"))), None)
    if path is None:
        return OriginalConfig()
    try:
        parameters = _at(YAML(typ="safe").load(read_text(path, _LARGEST_CONFIG)), "model", "params")
        if not isinstance(parameters, dict):
            return OriginalConfig()
        betas = {ours: float(parameters[theirs]) for theirs, ours in _BETAS.items() if theirs in parameters}
    except (YAMLError, BadInput, ValueError, TypeError):
        if not is_needed:
            return OriginalConfig()
        raise BadInput(
            f"{path} may say what {checkpoint.name} predicts, and is not readable YAML.",
            "Download it again, or set base.prediction to epsilon or v, as the model's page says.",
        ) from None
    return OriginalConfig(_prediction(checkpoint, parameters), _zero_terminal_snr(parameters), betas)


def edm_refusal(checkpoint: Path) -> BadInput:
    return BadInput(f"{checkpoint} was trained with EDM's noise levels, which are not supported.", "Use another one.")


def _prediction(checkpoint: Path, parameters: dict) -> str:
    """SD 1.x and 2.x state a `parameterization` unless it is epsilon. SDXL names a class."""
    scaling = str(_at(parameters, "denoiser_config", "params", "scaling_config", "target")).rpartition(".")[2]
    if "EDM" in scaling:
        raise edm_refusal(checkpoint)
    stated = str(parameters.get("parameterization") or _SCALINGS.get(scaling, "epsilon")).lower()
    return "epsilon" if stated == "eps" else stated


def _zero_terminal_snr(parameters: dict) -> bool | None:
    levels = str(_at(parameters, "denoiser_config", "params", "discretization_config", "target"))
    if "zerosnr" in levels.lower():
        return True
    stated = (parameters.get(key) for key in ("rescale_betas_zero_snr", "zero_terminal_snr", "ztsnr"))
    return next((value for value in stated if isinstance(value, bool)), None)


def _at(values: Any, *keys: str) -> Any:
    for key in keys:
        values = values.get(key) if isinstance(values, dict) else None
    return values
