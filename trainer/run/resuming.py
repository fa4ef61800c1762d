"""What an earlier launch settles for this one, found before the plan is made."""

from dataclasses import replace
from fractions import Fraction

from trainer.data.catalog import Catalog
from trainer.models.model import Model
from trainer.preflight.workload import Workload
from trainer.recipe.schema import Train
from trainer.store.amendments import steps_for
from trainer.store.folder import RunFolder
from trainer.store.identity import identity_of
from trainer.store.progress import amendments_for, find_progress


def steps_to_reach(work: Workload, asked: Train, model: Model, catalog: Catalog, folder: RunFolder, amend: bool) -> int:
    """Refuses a recipe that cannot go on from what the folder holds. Writes nothing.

    A length in epochs counts those already trained, however many steps each of them had.
    """
    if not (folder.record.finished or folder.checkpoints.steps()):
        return work.recipe.train.steps
    identity = identity_of(work.recipe, model, catalog, work.start)
    if epochs := _length_in_epochs(asked):
        amendments = amendments_for(folder, folder.checkpoints.newest(), identity, work.steps_per_epoch, amend)
        work = with_steps(work, steps_for(epochs, work.steps_per_epoch, amendments))
    find_progress(folder, identity, work.recipe, work.steps_per_epoch, amend)
    return work.recipe.train.steps


def with_steps(work: Workload, steps: int) -> Workload:
    return replace(work, recipe=work.recipe.but(train=work.recipe.train.but(steps=steps)))


def _length_in_epochs(train: Train) -> Fraction | None:
    if train.epochs:
        return Fraction(train.epochs)
    count, _, unit = str(train.steps).partition(" ")
    return Fraction(count) if unit else None
