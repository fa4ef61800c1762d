"""Traces against the real CPU allocator, on mid-size models."""

import functools

import pytest
import torch
from plans import target, workload

from trainer.preflight.measure import measure
from trainer.preflight.planner import make_plan

PLAIN = {"checkpointing": "all", "keep_attention": False, "offload_activations": False}
PLAIN |= {"streamed_blocks": 0, "precompute_modulation": False}
SAMPLES = {"prompts": ["a"]}
LEVERS = {"precompute_modulation": True, "streamed_blocks": "all", "offload_activations": True}


def traced_and_measured(architecture, **sections):
    plan = make_plan(workload(architecture, "mid", **{"data": {"resolution": 128}} | sections), target())
    peaks = measure(plan, torch.device("cpu")).peaks
    assert peaks.keys() == plan.phases.keys()
    traced = {name: need.usage.tensor_bytes for name, need in plan.phases.items()}
    return traced, {name: each.tensor_bytes for name, each in peaks.items()}


def slow(architecture, **sections):
    return pytest.param(architecture, sections, marks=pytest.mark.slow)


@functools.cache
def flux_step(*levers):
    memory = PLAIN | {key: LEVERS[key] for key in levers}
    return [side["train"] for side in traced_and_measured("flux1-dev", memory=memory)]


@pytest.mark.parametrize(
    ("architecture", "sections"),
    [
        ("flux1-dev", {"optimizer": {"name": "prodigy"}, "train": {"text_encoder": True}, "samples": SAMPLES}),
        ("flux1-dev", {"memory": {"quantize": "nf4", "checkpointing": 2, "keep_attention": True}}),
        ("sd15", {"method": "full", "optimizer": {"name": "adamw"}, "train": {"ema": 0.9}}),
        slow("sdxl", prior={"prompt": "a"}, samples=SAMPLES, memory={"checkpointing": "all"}),
        slow("sdxl", method="full", optimizer={"max_grad_norm": 0}, memory={"step_in_backward": True}),
        slow("sd21", lora={"dora": True}, data={"resolution": 128, "random_crop": True, "masked_loss": True}),
        slow("flux1-schnell", memory={"quantize": "int8", "streamed_blocks": 5, "cache_text": False}),
        slow("flux1-dev", method="full", memory={"master_weights": "bf16"}),
    ],
)
def test_every_phase_is_within_two_percent_of_the_allocator(architecture, sections):
    traced, measured = traced_and_measured(architecture, **sections)
    assert traced == pytest.approx(measured, rel=0.02)


@pytest.mark.parametrize("levers", [*((key,) for key in LEVERS), tuple(LEVERS)])
def test_a_lever_saves_what_was_predicted(levers):
    predicted, real = (plain - lean for plain, lean in zip(flux_step(), flux_step(*levers), strict=True))
    assert real > 0.005 * flux_step()[1]
    assert predicted == pytest.approx(real, rel=0.02)
