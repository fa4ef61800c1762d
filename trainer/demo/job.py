"""The demo's stages. Each leaves its result in the folder, and is skipped when that is already there."""

from contextlib import chdir
from pathlib import Path

import diffusers
import transformers

from trainer.demo.comparison import before_and_after
from trainer.demo.sprites import BACKGROUNDS, KNOWN, SIDE, SUBJECT, TEACHING_BACKGROUNDS, write_pictures
from trainer.demo.toy import TEXT_TOKENS, pretrained_toy
from trainer.files import appearing_whole, write_text
from trainer.recipe.reader import read_recipe
from trainer.run.training import train
from trainer.terminal import say

_RECIPE = """\
# The demo's recipe. From this folder: fitbooth train recipe.yaml
model: toy-flux
output_dir: run
data:
  resolution: {side}
  max_text_tokens: {tokens}
  sources:
    - images: pictures/subject
      repeats: 4
    - images: pictures/known    # reminders, so that other prompts keep their meaning
lora: {{rank: 16}}
train:
  steps: {steps}
  batch_size: 8
optimizer: {{lr: 4e-3, schedule: linear, warmup_steps: 10}}    # a toy takes a far higher rate than a real model
"""


def run_demo(folder: Path, pretraining_steps: int = 1500, lora_steps: int = 600) -> Path:
    """Works in a claimed folder, and returns the before-and-after picture's path."""
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    model, pictures, recipe_file, result = map(Path, ("toy-flux", "pictures", "recipe.yaml", "before-and-after.png"))
    # The recipe's paths are relative, so that a moved or copied folder never writes to the original.
    with chdir(folder):
        say(f"1/3  A toy Flux that draws: {', '.join(KNOWN)}", "bold")
        if model.exists():
            say(f"Reusing {folder / model}.")
        else:
            with appearing_whole(model) as partial:
                pretrained_toy(pretraining_steps).save_pretrained(partial)

        say(f'2/3  Teaching it that "{SUBJECT}" is a duck, with {folder / recipe_file}', "bold")
        if not pictures.exists():
            with appearing_whole(pictures) as partial:
                write_pictures(partial / "subject", [SUBJECT], TEACHING_BACKGROUNDS)
                write_pictures(partial / "known", KNOWN, BACKGROUNDS)
        if not recipe_file.exists():
            write_text(recipe_file, _RECIPE.format(side=SIDE, tokens=TEXT_TOKENS, steps=lora_steps))
        recipe = read_recipe(recipe_file)
        train(recipe)

        say("3/3  Drawing with the stock diffusers pipeline, without and with the LoRA", "bold")
        with appearing_whole(result) as partial:
            before_and_after(model, recipe.output_dir).save(partial, "PNG")
    return folder / result
