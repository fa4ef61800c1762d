"""The before-and-after picture, drawn by the stock pipeline."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from PIL import Image, ImageDraw, ImageFont

from trainer.demo.sprites import BACKGROUNDS, KNOWN, SIDE, SUBJECT, TEACHING_BACKGROUNDS, caption, draw
from trainer.families.registry import demo_toy
from trainer.run_files import DIFFUSERS_FILE

_GROUPS = {
    "The new subject": [caption(SUBJECT, background) for background in BACKGROUNDS],
    "What the model already knew": ["heart on pink", "tree on blue", "house on grey", "star on black"],
}
_TILE = 6 * SIDE
_PITCH = _TILE + 8
_GROUP_GAP = 20
_LEFT, _TOP = 120, 58


def before_and_after(model: Path, run: Path) -> Image.Image:
    pipeline = DiffusionPipeline.from_pretrained(model)
    pipeline.set_progress_bar_config(disable=True)
    before = _generate(pipeline)
    pipeline.load_lora_weights(run, weight_name=DIFFUSERS_FILE)
    scenes = [*product([SUBJECT], TEACHING_BACKGROUNDS), *product(KNOWN, BACKGROUNDS)]
    taught = {caption(*scene): draw(*scene) for scene in scenes}
    return _sheet([("Before", before), ("After, with\nthe LoRA", _generate(pipeline)), ("Training\npictures", taught)])


def _generate(pipeline: Any) -> dict[str, Image.Image]:
    prompts = [prompt for group in _GROUPS.values() for prompt in group]
    pictures = pipeline(
        prompts,
        width=SIDE,
        height=SIDE,
        num_inference_steps=8,
        max_sequence_length=demo_toy().TEXT_TOKENS,
        generator=torch.Generator().manual_seed(0),
    ).images
    return dict(zip(prompts, pictures, strict=True))


def _sheet(rows: Sequence[tuple[str, dict[str, Image.Image]]]) -> Image.Image:
    """A column for each prompt, and a row for each label with its pictures by prompt."""
    width = _LEFT + sum(len(prompts) * _PITCH + _GROUP_GAP for prompts in _GROUPS.values())
    sheet = Image.new("RGB", (width, _TOP + len(rows) * _PITCH + 8), "white")
    pen, large, small = ImageDraw.Draw(sheet), ImageFont.load_default(18), ImageFont.load_default(14)
    for index, (label, _) in enumerate(rows):
        pen.text((12, _TOP + index * _PITCH + _TILE // 2), label, "black", large, anchor="lm")
    left = _LEFT
    for title, prompts in _GROUPS.items():
        pen.text((left, 10), title, "black", large)
        for prompt in prompts:
            pen.text((left + _TILE // 2, _TOP - 6), prompt, "dimgrey", small, anchor="ms")
            for index, (_, pictures) in enumerate(rows):
                if prompt in pictures:
                    tile = pictures[prompt].resize((_TILE, _TILE), Image.Resampling.NEAREST)
                    sheet.paste(tile, (left, _TOP + index * _PITCH))
            left += _PITCH
        left += _GROUP_GAP
    return sheet
