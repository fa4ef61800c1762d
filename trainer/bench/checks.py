"""The GPU checks' cases. Each returns facts for the JSON report, with `passed`."""

import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from trainer.bench.cases import Case, stored_dtype
from trainer.bench.race import race
from trainer.bench.suite import FULL_SIZE
from trainer.formats.lora_files import read_lora
from trainer.memory.transport import transport_for
from trainer.models.synthetic import known_family, random_model
from trainer.preflight.allowances import allocator_budget
from trainer.preflight.measure import measure
from trainer.preflight.plan import Plan
from trainer.preflight.target import Target
from trainer.recipe.reader import build_recipe
from trainer.run.device import cap_allocator, release, synchronize
from trainer.run.training import train

Facts = dict[str, Any]

_SAMPLES: dict[str, Any] = {"samples": {"prompts": ["a"]}}
_PRIOR: dict[str, Any] = {"method": "full", "prior": {"prompt": "a"}, "data": {"resolution": 512}}
_MOST_ABOVE = 1.05


def _case(name: str, architecture: str, vram: float, ram: float | None = None, **sections: Any) -> Case:
    return Case(name, architecture, vram, {**_SAMPLES, **sections}, ram=ram)


PLANS = [
    _case("flux-24", "flux1-dev", 24, 28.8),
    _case("flux-12", "flux1-dev", 12, 28.8),
    _case("flux-80", "flux1-dev", 80),
    _case("sdxl-12-batch-4", "sdxl", 12, train={"batch_size": 4}),
    _case("flux-4", "flux1-dev", 4, 28.8),
    _case("sd2-full-12", "sd21", 12, **_PRIOR),
    _case("sd15-full-text-12", "sd15", 12, train={"text_encoder": True}, **_PRIOR),
    _case("sdxl-full-12", "sdxl", 12, method="full", optimizer={"max_grad_norm": 0}),
    _case("flux-full-80", "flux1-dev", 80, method="full"),
    _case("flux-text-24-batch-2", "flux1-dev", 24, train={"batch_size": 2, "text_encoder": True}),
    _case("flux-prodigy-12", "flux1-dev", 12, optimizer={"name": "prodigy"}, data={"resolution": 512}),
    _case("flux-disk-12", "flux1-dev", 12, memory={"stream_from": "disk"}),
    _case("flux-nf4-12", "flux1-dev", 12, memory={"quantize": "nf4"}),
    _case("flux-int8-24", "flux1-dev", 24, memory={"quantize": "int8"}),
]
# Speed-ups that `auto` may choose once these have shown them to work.
UNTRIED = [
    Case("sd15-graphs", "sd15", sections={"memory": {"cuda_graphs": True}}),
    Case("sdxl-graphs", "sdxl", sections={"memory": {"cuda_graphs": True}}),
    Case("flux-80-compiled", "flux1-dev", 80, {"memory": {"compile": True}}),
]


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Target, torch.device], Facts]
    case: Case | None = None
    """What to plan beforehand, on another core."""


def checks(tiny: bool, gpus: int) -> list[Check]:
    def sized(case: Case) -> Case:
        if not tiny:
            return case
        memory = {"streamed_blocks": 3} if case.name == "flux-12" else case.sections.get("memory", {})
        return replace(case, size="tiny", sections={**case.sections, "data": {"resolution": 32}, "memory": memory})

    plans = [Check(f"plan-{case.name}", partial(check_plan, case), case) for case in map(sized, PLANS)]
    raced = map(sized, FULL_SIZE + UNTRIED * bool(gpus))
    races = [Check(f"bench-{case.name}", partial(check_speed, case), case) for case in raced]
    own_gpu = [Check("own-gpu", check_own_gpu)] * (gpus > 1)
    return [Check("levers", check_levers), *own_gpu, *plans[:4], *races[:4], *plans[4:], *races[4:]]


def check_plan(case: Case, present: Target, device: torch.device) -> Facts:
    """The plan runs within its budget, and each phase's prediction is at most 5% above what it takes, never below."""
    plan = case.plan(present)
    if not plan.fits:
        return {"passed": False, "error": f"does not fit: {plan.shortfall}"}
    model = case.model(stored_dtype(present))
    cap_allocator(device, allocator_budget(plan.target), always=True)
    measured = measure(plan, device, steps=3, model=model)
    context = _context_bytes(present, device)
    phases: dict[str, Facts] = {
        name: {
            "predicted_tensor_bytes": need.usage.tensor_bytes,
            "measured_tensor_bytes": measured.peaks[name].tensor_bytes,
            "predicted_device_bytes": need.device_bytes,
            "measured_device_bytes": measured.peaks[name].reserved_bytes + context,
            "allowances": need.allowances,
        }
        for name, need in plan.phases.items()
    }
    predicted, taken = (
        max(phase[f"{side}_device_bytes"] for phase in phases.values()) for side in ("predicted", "measured")
    )
    facts = {
        "passed": taken <= plan.target.budget,
        "prediction_on_aim": taken <= predicted <= _MOST_ABOVE * taken,
        "memory": plan.memory.model_dump(),
        "context_bytes": context,
        "phases": phases,
        "predicted_step_seconds": plan.step_seconds,
        "step_seconds": measured.step_seconds,
    }
    if plan.settings.streamed_blocks and case.name == "flux-12":
        cap_allocator(device, allocator_budget(present), always=True)
        facts["streaming"] = _streaming_cost(
            plan, measured.step_seconds, partial(measure, device=device, steps=3, model=model), device
        )
    return facts


def check_speed(case: Case, present: Target, device: torch.device) -> Facts:
    return {"passed": True, **race(case, present, device, steps=3 if case.size else 5, with_counts=False)}


def check_levers(present: Target, device: torch.device) -> Facts:
    """Whole runs, with real asynchronous copies where there is a GPU: the levers must not change the weights."""
    levers = {"streamed_blocks": "all", "checkpointing": 3, "offload_activations": True, "precompute_modulation": True}
    plain, lean = _trained_ups(), _trained_ups(**levers, keep_attention=True)
    difference = float((plain - lean).norm() / plain.norm())
    return {"passed": difference < 0.01, "relative_difference": difference}


def check_own_gpu(present: Target, device: torch.device) -> Facts:
    """A whole run on the second card makes no context on the first."""
    os.environ["LOCAL_RANK"] = "1"
    _trained_ups(streamed_blocks="all", checkpointing="all", offload_activations=True)
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    contexts = [index for index in range(torch.cuda.device_count()) if has_context(index)]
    return {"passed": contexts == [1], "cards_with_a_context": contexts}


def _trained_ups(**memory: Any) -> torch.Tensor:
    model = random_model(known_family("flux1-dev", "tiny"))
    with tempfile.TemporaryDirectory() as scratch:
        photos, output = Path(scratch) / "photos", Path(scratch) / "run"
        photos.mkdir()
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(photos / "0.png")
        for steps in (2, 4):  # the second resumes
            values = {
                "model": "tiny",
                "output_dir": str(output),
                "data": {"resolution": 32, "max_text_tokens": 16, "sources": [{"images": str(photos), "prompt": "a"}]},
                "train": {"steps": steps},
                "optimizer": {"name": "adamw", "lr": 1e-2, "eps": 1e-4},
                "samples": {"prompts": ["a"], "steps": 2},
                "memory": {"precision": "fp32", **memory},
            }
            train(build_recipe(values), model)
        layers = read_lora(output, model.family)[model.family.denoiser]
    return torch.cat([layers[name].up.flatten() for name in sorted(layers)])


def _context_bytes(present: Target, device: torch.device) -> int:
    """What this process holds outside torch's allocator, given that the card was otherwise as free as at the start."""
    if device.type == "cpu":
        return 0
    return present.budget - torch.cuda.mem_get_info(device)[0] - torch.cuda.memory_reserved(device)


def _streaming_cost(plan: Plan, seconds: float, run: Callable[[Plan], Any], device: torch.device) -> Facts:
    release(device)
    training = replace(plan, phases={}, settings=plan.settings.but(streamed_blocks=0))
    resident, transport = run(training).step_seconds, transport_for(device)
    source = transport.host_empty([1 << 28 if device.type == "cuda" else 1 << 20], torch.uint8, pinned=True)
    destination = transport.to_device(source)
    synchronize(device)
    started = time.perf_counter()
    transport.start([(destination, source)])()
    synchronize(device)
    link = source.nbytes / (time.perf_counter() - started)
    transfer = 2 * plan.work.passes(plan.settings.micro_batch) * plan.phases["load"].usage.host_bytes / link
    return {
        "resident_step_seconds": resident,
        "slowdown": seconds / resident,
        "link_bytes_per_second": link,
        "transfer_seconds": transfer,
        "share_hidden": 1 - (seconds - resident) / transfer,
    }
