"""The flags that name pictures, and those whose meaning depends on them: epochs and random crops."""

import math
from functools import cache
from typing import TYPE_CHECKING

from trainer.errors import BadInput
from trainer.scripts.draft import Draft

if TYPE_CHECKING:
    from trainer.data.catalog import Catalog

_SOURCE = "data.sources.0"


def set_sources(draft: Draft) -> None:
    line = draft.line
    if (line["instance_data_dir"] is None) == (line["dataset_name"] is None):
        either = " or --dataset_name, and not both" * ("dataset_name" in line.script.flags)
        raise BadInput("The command line must name one set of pictures.", f"Give --instance_data_dir{either}.")
    draft.copy(
        {
            f"{_SOURCE}.images": "instance_data_dir",
            f"{_SOURCE}.dataset": "dataset_name",
            f"{_SOURCE}.prompt": "instance_prompt",
            f"{_SOURCE}.repeats": "repeats",
            "data.resolution": "resolution",
            "data.flip": "random_flip",
            "data.max_text_tokens": "max_sequence_length",
        }
    )
    draft.set("data.buckets", False)
    draft.set(f"{_SOURCE}.captions", bool(line["dataset_name"] and line["caption_column"]))
    if line["dataset_name"]:
        columns = {"config": "dataset_config_name", "image_column": "image_column", "caption_column": "caption_column"}
        draft.copy({f"{_SOURCE}.{key}": flag for key, flag in columns.items()})
    if line["with_prior_preservation"]:
        if not line["class_prompt"]:
            raise BadInput("--with_prior_preservation needs --class_prompt.", "Describe the class: `a photo of a dog`.")
        draft.copy({"prior.prompt": "class_prompt"})
        draft.copy(
            {"prior.images": "class_data_dir", "prior.count": "num_class_images", "prior.weight": "prior_loss_weight"}
        )


def set_epochs_and_crops(draft: Draft, processes: int) -> None:
    """Reads the pictures only where a flag cannot be translated without them."""
    from trainer.data.catalog import missing_sources, read_catalog

    line, recipe = draft.line, draft.recipe()

    @cache
    def catalog() -> "Catalog":
        return read_catalog(recipe, multiple=1, remember=False)

    def in_steps(flag: str) -> int:
        rows = max(len(catalog().subjects) * (line["repeats"] or 1), recipe.prior.count if recipe.prior else 0)
        steps = line[flag] * math.ceil(
            rows / (line["train_batch_size"] * line["gradient_accumulation_steps"] * processes)
        )
        line.note(f"--{flag} {line[flag]} is {steps} step{'s' * (steps != 1)}, as an epoch is {rows} pictures.")
        return int(steps)

    if line["max_train_steps"] is None:
        draft.set("train.steps", in_steps("num_train_epochs"))
    if recipe.samples.prompts and "validation_epochs" in line.script.flags:
        draft.set("samples.every", in_steps("validation_epochs"))

    if line["center_crop"]:
        return
    if not line.script.crops_every_step:
        line.note("Crops are central, as with --center_crop. The script kept one random crop for the whole run.")
    elif missing_sources(recipe) or not _all_square(catalog()):
        draft.set("data.random_crop", True)
        line.note("Random crops keep the VAE at work in every step. --center_crop would let latents be cached.")


def _all_square(catalog: "Catalog") -> bool:
    return all(example.size[0] == example.size[1] for example in (*catalog.subjects, *catalog.priors))
