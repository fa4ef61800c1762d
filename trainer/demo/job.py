"""The demo's stages. Each leaves its result in the folder, and is skipped when that is already there."""

from contextlib import chdir
from itertools import chain, count, product
from pathlib import Path

import diffusers
import transformers

from trainer.demo.comparison import before_and_after
from trainer.demo.sprites import BACKGROUNDS, KNOWN, SIDE, SUBJECT, TEACHING_BACKGROUNDS, caption, draw, write_pictures
from trainer.events import say
from trainer.families.registry import demo_toy
from trainer.files import appearing_whole, write_text
from trainer.recipe.reader import read_recipe
from trainer.run.training import train
from trainer.run_files import RECIPE
from trainer.store.ownership import OwnedFiles

_RECIPE = """\
# The demo's recipe. From this folder: fitbooth train {file}
model: {model}
output_dir: run
data:
  resolution: {side}
  max_text_tokens: {tokens}
  sources:
    - images: pictures/subject
      repeats: 4
    - images: pictures/known    # reminders, so that other prompts keep their meaning
samples: {{prompts: []}}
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
    toy = demo_toy()
    model, pictures, recipe_file = Path(f"toy-{toy.NAME.lower()}"), Path("pictures"), Path(RECIPE)
    # The recipe's paths are relative, so that a moved or copied folder never writes to the original.
    with chdir(folder):
        say(f"1/3  A toy {toy.NAME} that draws: {', '.join(KNOWN)}", "heading")
        if model.exists():
            say(f"Reusing {folder / model}.")
        else:
            with appearing_whole(model) as partial:
                scenes = {caption(*scene): draw(*scene) for scene in product(KNOWN, BACKGROUNDS)}
                toy.pretrained_toy(scenes, SUBJECT, pretraining_steps).save_pretrained(partial)

        say(f'2/3  Teaching it that "{SUBJECT}" is a duck, with {folder / recipe_file}', "heading")
        if not pictures.exists():
            with appearing_whole(pictures) as partial:
                write_pictures(partial / "subject", [SUBJECT], TEACHING_BACKGROUNDS)
                write_pictures(partial / "known", KNOWN, BACKGROUNDS)
        if not recipe_file.exists():
            write_text(
                recipe_file,
                _RECIPE.format(file=recipe_file, model=model, side=SIDE, tokens=toy.TEXT_TOKENS, steps=lora_steps),
            )
        recipe = read_recipe(recipe_file)
        train(recipe)

        say("3/3  Drawing with the stock diffusers pipeline, without and with the LoRA", "heading")
        owned = OwnedFiles(Path())
        names = chain(["before-and-after.png"], (f"before-and-after-{number}.png" for number in count(2)))
        result = next(name for name in names if not owned.is_in_the_way(name))
        with owned.writing(result) as partial:
            before_and_after(model, recipe.output_dir).save(partial, "PNG")
    return folder / result
