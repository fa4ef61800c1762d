"""Making the checks' traces on one machine, so that another need not spend its card's time on them."""

import shutil
from pathlib import Path

from trainer.bench.checks.check import Check
from trainer.bench.checks.workers import plan_ahead
from trainer.errors import BadInput
from trainer.events import progress
from trainer.preflight.planning.target import Target
from trainer.preflight.trace.memo import code_identity, noting_files, traces_folder

_PREFIX = "fitbooth-traces-"


def prepare_traces(checks: list[Check], target: Target, folder: Path) -> None:
    """Adds to `folder`, so one folder can serve several cards."""
    bundle, plans = _bundle(folder), [check.plan for check in checks if check.plan]
    try:
        bundle.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"{folder} cannot be written: {error.strerror}.", "Name another folder.") from None
    with noting_files() as used, progress("Planning", len(plans)) as advance:
        for plan in plans:
            plan_ahead(plan, target)
            advance()
    for path in used:
        copy = bundle / path.relative_to(traces_folder())
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def take_traces(folder: Path) -> None:
    if not any(folder.glob(f"{_PREFIX}*")):
        raise BadInput(f"{folder} holds no traces.", "Make them with `fitbooth check --prepare FOLDER`.")
    if not _bundle(folder).is_dir():
        raise BadInput(
            f"The traces in {folder} are for other versions of fitbooth, torch, diffusers, transformers or peft.",
            "Prepare them with the versions that are installed here, or leave out --traces.",
        )
    shutil.copytree(_bundle(folder), traces_folder(), dirs_exist_ok=True, copy_function=shutil.copyfile)


def _bundle(folder: Path) -> Path:
    return folder / f"{_PREFIX}{code_identity()[:16]}"
