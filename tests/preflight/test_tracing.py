"""The trace follows the real run: the same rows, and every tensor where a GPU would need it."""

import pytest
import torch
from assembly import assemble
from harness import ONE_OF_EACH, photos, recipe_for
from plans import workload

from trainer.memory.settings import Settings
from trainer.memory.transport import Transport
from trainer.models.opening import open_model
from trainer.preflight.rehearsal import Rehearsal
from trainer.preflight.stage import Stage
from trainer.preflight.tracer import Tracer
from trainer.preflight.workload import Workload


@pytest.mark.parametrize("family", ONE_OF_EACH)
@pytest.mark.parametrize("cached", [True, False])
def test_rehearsed_rows_are_shaped_like_real_ones(tiny, tmp_path, family, cached):
    data = {"masked_loss": cached, "buckets": False}
    recipe = recipe_for(tiny(family), photos(tmp_path / "sks", 1), tmp_path / "run", data=data)
    settings = Settings(cache_latents=cached, cache_text=cached, precompute_modulation=family == "flux1-dev")
    trainee, feed = assemble(recipe, settings)
    model = open_model(recipe.model)
    rehearsed = Rehearsal(Workload.of(recipe, model), settings, model, Transport()).passes(trainee, 1)

    def layout(passes):
        return {key: (value.shape, value.dtype) for key, value in passes[0][0].items()}

    assert layout(rehearsed) == layout(feed.passes(0))
    feed.close()


def test_the_tracer_notices_a_tensor_left_on_the_host():
    tracer = Tracer(cuda=True)
    with tracer.tracing() as transport:
        transport.empty([4], torch.float32) + transport.host_empty([4], torch.float32)
    assert tracer.misplaced == ["aten.add.Tensor"]


@pytest.mark.parametrize(
    ("family", "sections", "settings"),
    [
        ("flux1-schnell", {"lora": {"dora": True}}, {"streamed_blocks": 99, "compact_weights": True}),
        ("flux1-dev", {}, {"streamed_blocks": 3, "quantize": "nf4", "precompute_modulation": True}),
        ("sdxl", {"train": {"text_encoder": True}}, {"streamed_blocks": 99, "quantize": "int8", "precision": "bf16"}),
        ("sd15", {"method": "full"}, {"cache_latents": False, "vae_on_cpu": True, "cache_text": False}),
    ],
)
def test_no_changed_layer_is_left_on_the_host(family, sections, settings):
    settings = Settings(checkpointing=2, offload_activations=True, stream_text_encoder=True, **settings)
    stage = Stage(workload(family, **sections), settings, cuda=True)
    trainee = stage.load()
    with stage.phase() as rehearsal:
        for encoder in stage.work.family.encoders:
            rehearsal.encode_text(encoder)
        rehearsal.backward(trainee, rehearsal.passes(trainee, 1))
        stage.update(rehearsal, trainee)
        rehearsal.sample(trainee)
    assert stage.tracer.misplaced == []
