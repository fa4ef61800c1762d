"""The parts of a run up to its first step, for tests that look inside one."""

import torch

from trainer.data.catalog import read_catalog
from trainer.data.stream import RowStream
from trainer.engine.defaults import text_options, with_defaults
from trainer.engine.trainee import Trainee
from trainer.memory.transport import Transport
from trainer.models.opening import open_model
from trainer.run.feed import Feed
from trainer.run.latents import Latents
from trainer.run.texts import Texts
from trainer.run.world import World


def assemble(recipe, settings, trainee=None):
    model, world = open_model(recipe.model), World(torch.device("cpu"))
    recipe = with_defaults(recipe, model.family)
    catalog = read_catalog(recipe, model.family.pixel_multiple, remember=False)
    trainee = trainee or Trainee(model, recipe, settings, Transport())
    texts = Texts(model, text_options(recipe.data), settings, recipe.cache_folder, {})
    latents = Latents(model, recipe.data, settings, recipe.cache_folder)
    cached = [encoder for encoder in model.family.encoders if encoder not in trainee.networks.encoders]
    texts.encode(cached, RowStream(recipe, catalog).captions(), Transport(), world, verify=False)
    if settings.cache_latents:
        views = [(example, flip) for example in catalog.subjects + catalog.priors for flip in (False, True)]
        latents.encode(views, Transport(), world, verify=False)
    return trainee, Feed(recipe, catalog, trainee.networks, texts, latents, settings, world)
