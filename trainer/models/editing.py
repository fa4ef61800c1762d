"""A model with the layers that only reference pictures need, where a job has any."""

from dataclasses import replace

from trainer.errors import BadInput
from trainer.models.model import Model
from trainer.recipe.schema import Recipe


def for_editing(model: Model) -> Model:
    return replace(model, family=model.family.for_editing())


def ready_to_train_on(recipe: Recipe, model: Model) -> Model:
    """Which layers are trained follows from the training pictures alone, so samples and validation cannot add any."""
    if any(source.references for source in recipe.data.sources):
        return for_editing(model)
    is_only_shown = recipe.samples.references or any(source.references for source in recipe.validation_sources)
    if is_only_shown and for_editing(model).family.configs != model.family.configs:
        raise BadInput(
            f"{model.family.title} loads its layers for references only when it is trained on some.",
            "Remove the references from `samples` and `validation`. `sample RUN --reference FILE` tries an edit.",
        )
    return model
