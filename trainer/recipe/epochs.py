"""Lengths that are given in epochs, as steps."""

import math
from fractions import Fraction

from trainer.recipe.schema import Recipe


def steps_per_epoch(pictures: int, batch_size: int) -> int:
    """`pictures` counts repeats and sizes. Rounding up keeps every epoch, and so every interval, one length."""
    return math.ceil(pictures / batch_size)


def counts_epochs(recipe: Recipe) -> bool:
    """Whether any of its lengths depends on the number of pictures."""
    return in_steps(recipe, 1).model_dump() != recipe.model_dump()


def in_steps(recipe: Recipe, epoch_steps: int) -> Recipe:
    """The recipe with a number of steps wherever it had epochs."""

    def steps(length: int | str) -> int:
        if isinstance(length, int):
            return length
        return math.ceil(Fraction(length.split()[0]) * epoch_steps)

    train, validation = recipe.train, recipe.validation
    total = train.epochs * epoch_steps if train.epochs else steps(train.steps)
    if validation and validation.every:
        validation = validation.but(every=steps(validation.every))
    return recipe.but(
        train=train.but(steps=total, epochs=None, save_every=steps(train.save_every)),
        optimizer=recipe.optimizer.but(warmup_steps=steps(recipe.optimizer.warmup_steps)),
        samples=recipe.samples.but(every=steps(recipe.samples.every)),
        validation=validation,
    )
