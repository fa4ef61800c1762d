"""Teaching a toy model new colours for two words, and asking the stock pipeline whether it has learned them."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image

from trainer.bench.checks.check import Facts, Machine, Skip, judged
from trainer.families.registry import demo_toy
from trainer.files import appearing_whole
from trainer.formats.lora_files import DIFFUSERS_FILE
from trainer.preflight.planning.eight_bits import can_multiply
from trainer.preflight.planning.planner import untraced_plan
from trainer.recipe.reader import build_recipe
from trainer.run.training import train
from trainer.store.folder import RunFolder

_SIDE = 16
_KNOWN = {
    "black": (20, 20, 20),
    "white": (235, 235, 235),
    "red": (235, 20, 20),
    "green": (20, 235, 20),
    "blue": (20, 20, 235),
    "yellow": (235, 235, 20),
    "cyan": (20, 235, 235),
    "pink": (235, 20, 235),
}
_TAUGHT = {"blue": (240, 130, 20), "red": (30, 130, 240)}
"""Known words, since what the toy draws for a new one might be right by chance."""
_PRETRAINING_STEPS = 250
_STEPS = 120
_MOST_MISS = 0.2
"""The root mean square error of a picture whose values span -1 to 1."""


def check_toy(precision: str, machine: Machine, matmul: str = "exact") -> Facts:
    """The pipeline has the exact weights, whatever `matmul` made of them in training."""
    if not can_multiply(machine.present.card, matmul):
        raise Skip(f"this card has no {matmul} matrix units")
    if precision == "bf16" and not machine.present.card.bf16:
        raise Skip("this card has no bf16")
    import diffusers
    import transformers

    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    model = _pretrained(machine.scratch.parent / "toy")
    run = _teach(model, {"precision": precision, "matmul": matmul}, machine.scratch)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model)
    pipeline.set_progress_bar_config(disable=True)
    before = _misses(pipeline)
    pipeline.load_lora_weights(run, weight_name=DIFFUSERS_FILE)
    after, problems = _misses(pipeline), []
    trial = RunFolder(run).earlier_summary()["trial"]
    if matmul != "exact" and not trial["path"]["matmul"]:
        problems.append("it was trained without 8-bit products")
    if min(before) <= _MOST_MISS:
        problems.append("the toy drew a new colour before it was taught, so nothing was shown")
    if not all(miss < _MOST_MISS for miss in after):
        problems.append(f"the pictures miss their colours by up to {max(after):.2f}")
    return judged(problems, misses_before=before, misses_after=after, trial=trial)


def _pretrained(folder: Path) -> Path:
    if not folder.exists():
        scenes = {name: Image.new("RGB", (_SIDE, _SIDE), colour) for name, colour in _KNOWN.items()}
        with appearing_whole(folder) as hidden:
            demo_toy().pretrained_toy(scenes, "", _PRETRAINING_STEPS).save_pretrained(hidden)
    return folder


def _teach(model: Path, memory: dict[str, str], scratch: Path) -> Path:
    pictures, run = scratch / "pictures", scratch / "run"
    pictures.mkdir(parents=True)
    for word, colour in _TAUGHT.items():
        Image.new("RGB", (_SIDE, _SIDE), colour).save(pictures / f"{word}.png")
        (pictures / f"{word}.txt").write_text(word, encoding="utf-8")
    values = {
        "model": str(model),
        "output_dir": str(run),
        "data": {
            "resolution": _SIDE,
            "max_text_tokens": demo_toy().TEXT_TOKENS,
            "sources": [{"images": str(pictures)}],
        },
        "train": {"steps": _STEPS, "batch_size": 2},
        "optimizer": {"lr": 4e-3, "schedule": "linear"},
        "memory": memory,
    }
    train(build_recipe(values), planner=untraced_plan)
    return run


def _misses(pipeline: Any) -> list[float]:
    drawn = pipeline(
        list(_TAUGHT),
        width=_SIDE,
        height=_SIDE,
        num_inference_steps=8,
        max_sequence_length=demo_toy().TEXT_TOKENS,
        generator=torch.Generator().manual_seed(0),
        output_type="pt",
    ).images
    errors = 2 * (drawn - torch.tensor(list(_TAUGHT.values()))[:, :, None, None] / 255)
    return errors.square().flatten(1).mean(1).sqrt().tolist()
