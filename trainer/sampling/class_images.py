"""Drawing the class images that are missing, with the base model, at the training resolution."""

from collections.abc import Sequence

from trainer.data.class_images import ClassImage
from trainer.devices.process_group import ProcessGroup
from trainer.devices.transport import Transport
from trainer.models.model import Model
from trainer.preflight.planning.plan import Plan
from trainer.preflight.planning.planner import class_image_settings
from trainer.sampling.generation import Generation
from trainer.sampling.pictures import Picture
from trainer.seeds import derive_seed


def generate_class_images(
    plan: Plan, model: Model, images: Sequence[ClassImage], transport: Transport, group: ProcessGroup
) -> None:
    """A picture's seed follows from its number, so one that was deleted comes back the same."""
    work, recipe = plan.work, plan.work.recipe
    generation = Generation(
        model,
        work.class_images,
        work.text_options,
        class_image_settings(plan.settings, plan.blocks),
        transport,
        recipe.cache_folder,
        for_training=True,
    )
    pictures = [
        Picture(each.path, each.prompt, derive_seed(recipe.seed, "class image", each.number)) for each in images
    ]
    generation.draw("Class images", pictures, group)
