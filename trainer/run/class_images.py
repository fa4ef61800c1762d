"""Generating the class images that are missing, with the base model, at the training resolution."""

from itertools import count, islice

from trainer.engine.defaults import text_options
from trainer.errors import BadInput
from trainer.memory.transport import Transport
from trainer.models.model import Model
from trainer.preflight.plan import Plan
from trainer.preflight.planner import class_image_settings
from trainer.recipe.schema import Recipe
from trainer.run.generation import Generation
from trainer.run.pictures import Picture
from trainer.run.world import World
from trainer.seeds import derive_seed, digest


def refuse_stale_class_images(recipe: Recipe) -> None:
    """Their names carry their prompt's digest. A folder that the user named is theirs to judge."""
    if recipe.prior and not recipe.prior.images:
        own = f"class-{_tag(recipe)}-"
        if any(not path.name.startswith(own) for path in recipe.class_folder.glob("class-*-*.png")):
            raise BadInput(
                f"prior.prompt is not the prompt that the pictures in {recipe.class_folder} were drawn for.",
                "Restore it, or choose another output_dir. To use them anyway, name their folder in prior.images.",
            )


def generate_class_images(plan: Plan, model: Model, missing: int, transport: Transport, world: World) -> None:
    recipe = plan.work.recipe
    assert recipe.prior
    prompt = recipe.prior.prompt

    def choose() -> list[Picture]:
        paths = ((index, recipe.class_folder / f"class-{_tag(recipe)}-{index:05}.png") for index in count())
        free = islice(((index, path) for index, path in paths if not path.exists()), missing)
        return [Picture(path, prompt, derive_seed(recipe.seed, "class image", index)) for index, path in free]

    generation = Generation(
        model,
        plan.work.class_images,
        text_options(recipe.data),
        class_image_settings(plan.settings, plan.blocks),
        transport,
        recipe.cache_folder,
        for_training=True,
    )
    generation.draw("Class images", world.on_main(choose), world)


def _tag(recipe: Recipe) -> str:
    return digest(recipe.prior and recipe.prior.prompt)[:8]
