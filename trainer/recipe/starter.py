"""A short, commented recipe for a folder of pictures."""

import json
from pathlib import Path


def starter_recipe(
    photos: Path, model: str, prompt: str | None, sample_prompt: str, resolution: int, pictures: int
) -> str:
    steps = min(max(100 * pictures, 500), 3000)
    fallback = f"\n      prompt: {_quoted(prompt)}   # for pictures without a NAME.txt" if prompt else ""
    return f"""\
# `fitbooth train FILE` runs this file. Any key can be changed on its command line, as in train.steps=800.
model: {_quoted(model)}
output_dir: {_quoted(f"runs/{photos.resolve().name}")}
data:
  resolution: {resolution}   # half the side is about four times faster a step
  sources:
    - images: {_quoted(photos.as_posix())}{fallback}
lora:
  rank: 16   # a higher rank holds more detail, in a larger file
train:
  steps: {steps}   # about 100 a picture; the samples show when it is enough
optimizer:
  lr: 1e-4
samples:
  prompts: [{_quoted(sample_prompt)}]
  every: 250
"""


def _quoted(text: str) -> str:
    """Single quotes keep backslashes as they are. Only a line break needs the other kind."""
    return "'" + text.replace("'", "''") + "'" if text.isprintable() else json.dumps(text, ensure_ascii=False)
