"""What a model predicts, and on which noise schedule: from the recipe, a file's markers and the config beside it."""

import copy

from trainer.errors import BadInput
from trainer.events import warn
from trainer.families.files import SingleFile
from trainer.families.parts.component import Configs
from trainer.families.stable_diffusion.files import is_version_2
from trainer.families.stable_diffusion.original_config import OriginalConfig, config_beside, edm_refusal
from trainer.recipe.schema import Base

_PREDICTIONS = {"v": "v_prediction", "epsilon": "epsilon"}
_BY_ARCHITECTURE = {"stable-diffusion-v2-768-v": "v", "stable-diffusion-v2-512": "epsilon"}
_SD2_BASE_LATENT_SIDE = 64


def with_prediction(configs: Configs, base: Base, file: SingleFile | None) -> tuple[Configs, Configs | None]:
    """The configs and, if zero terminal SNR is only assumed, the same without it."""
    configs, zero_terminal_snr = copy.deepcopy(configs), base.zero_terminal_snr
    prediction: str | None = base.prediction
    scheduler, is_assumed = configs["scheduler"], False
    if file:
        beside = config_beside(file.path, is_needed=base.prediction is None)
        prediction = _prediction_of(file, beside, base, configs)
        scheduler.update(beside.betas)
        # SD 2.x comes at 768 px with v-prediction, and at 512 px without.
        if is_version_2(configs) and prediction == "epsilon" and not base.configs:
            configs["unet"]["sample_size"] = _SD2_BASE_LATENT_SIDE
            configs["vae"]["sample_size"] = 8 * _SD2_BASE_LATENT_SIDE
        made_for_v = scheduler.get("prediction_type") == "v_prediction"
        if zero_terminal_snr is None and (prediction == "v" or (prediction is None and made_for_v)):
            zero_terminal_snr = _marked_schedule(file, beside)
            # SD 1.x and SDXL are retrained to predict v in order to reach pure noise. SD 2.x was made without it.
            if zero_terminal_snr is None and not (made_for_v or is_version_2(configs) or "v_pred" in file.tensors):
                zero_terminal_snr = is_assumed = True
    if prediction:
        scheduler["prediction_type"] = _PREDICTIONS[prediction]
    unassumed = copy.deepcopy(configs) if is_assumed else None
    if zero_terminal_snr is not None:
        _set_terminal_snr(configs, zero_terminal_snr)
    return configs, unassumed


def _set_terminal_snr(configs: Configs, is_zero: bool) -> None:
    scheduler = configs["scheduler"]
    if is_zero == bool(scheduler.get("rescale_betas_zero_snr")):
        return
    if is_zero and scheduler.get("prediction_type") != "v_prediction":
        raise BadInput(
            "base.zero_terminal_snr needs a model that predicts v. From pure noise, epsilon says nothing of a picture.",
            "If the model's page says v-prediction, set base.prediction: v. Otherwise remove base.zero_terminal_snr.",
        )
    scheduler["rescale_betas_zero_snr"] = is_zero
    if is_zero:
        euler = "EulerDiscreteScheduler"  # SD 1.x's own scheduler cannot start from pure noise
        configs["model_index"]["scheduler"] = ["diffusers", euler]
        scheduler.update(_class_name=euler, timestep_spacing="trailing")


def _prediction_of(file: SingleFile, beside: OriginalConfig, base: Base, configs: Configs) -> str | None:
    if "edm_mean" in file.tensors or "edm_vpred.sigma_max" in file.tensors:
        raise edm_refusal(file.path)
    given, marked = base.prediction, _marked_prediction(file, beside)
    if given and marked and given != marked:
        warn(f"{file.path} is marked as predicting {marked}, and base.prediction says {given}. Using {given}.")
    prediction = given or marked
    if prediction is None and is_version_2(configs):
        raise BadInput(
            f"{file.path} is an SD 2.x model, and does not say whether it predicts epsilon or v.",
            "Set base.prediction: v if it descends from a 768 px model, epsilon if from a 512 px `base` model.",
        )
    if prediction and prediction not in _PREDICTIONS:
        raise BadInput(
            f"{file.path} is marked as predicting {prediction}, and only epsilon and v are supported.",
            "Use another checkpoint or, if the mark is wrong, set base.prediction.",
        )
    return prediction


def _marked_prediction(file: SingleFile, beside: OriginalConfig) -> str | None:
    """The metadata comes last, because merging tools copy it from other models."""
    if "v_pred" in file.tensors:
        return "v"
    if beside.prediction:
        return beside.prediction
    if stated := file.metadata.get("modelspec.prediction_type", "").lower():
        return {"eps": "epsilon", "v_prediction": "v", "v-prediction": "v", "v_pred": "v"}.get(stated, stated)
    if file.metadata.get("ss_v_parameterization") == "True":
        return "v"
    return _BY_ARCHITECTURE.get(file.metadata.get("modelspec.architecture", ""))


def _marked_schedule(file: SingleFile, beside: OriginalConfig) -> bool | None:
    if "ztsnr" in file.tensors:
        return True
    if beside.zero_terminal_snr is not None:
        return beside.zero_terminal_snr
    return {"True": True, "False": False}.get(file.metadata.get("ss_zero_terminal_snr", ""))
