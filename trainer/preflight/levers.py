"""The values that the planner may give each `memory` key, best first. A new lever is a line here."""

import os
from dataclasses import dataclass, field, fields
from itertools import product
from typing import Any

from trainer.errors import BadInput
from trainer.memory.settings import DTYPES, Settings
from trainer.preflight.probes import ALL_BLOCKS
from trainer.preflight.target import Target
from trainer.preflight.workload import Workload

LOSSLESS = {"quantize": "none", "master_weights": "fp32", "vae_tiling": False}
_PIXELS_THAT_FILL_A_CARD = 1024 * 1024
_LARGEST_BATCH = 8
_COMPILED_GAIN = 0.05
_SECONDS_TO_COMPILE = 120


@dataclass
class Levers:
    options: dict[str, list[Any]]
    notes: list[str] = field(default_factory=list)

    def combinations(self, base: Settings, *keys: str) -> list[Settings]:
        """The last key varies fastest."""
        return [
            base.but(**dict(zip(keys, values, strict=True))) for values in product(*(self.options[k] for k in keys))
        ]

    @property
    def first(self) -> Settings:
        return Settings(**{key: values[0] for key, values in self.options.items()})


def pinned(work: Workload) -> dict[str, Any]:
    """The keys that the user set."""
    values = {each.name: getattr(work.recipe.memory, each.name) for each in fields(Settings)}
    counts = {"none": 0, "all": ALL_BLOCKS}
    for key in ("checkpointing", "streamed_blocks"):
        values[key] = counts.get(values[key], values[key])
    return {key: value for key, value in values.items() if value != "auto"}


def levers_for(work: Workload, target: Target) -> Levers:
    recipe, family, card, pins = work.recipe, work.family, target.card, pinned(work)
    is_full, precision = recipe.method == "full", pins.get("precision") or _precision(work, target, pins)
    _refuse_impossible(work, target, pins, precision)
    stored_small = work.stored_dtypes[family.denoiser].itemsize < DTYPES[precision].itemsize
    encoders_small = any(work.stored_dtypes[e.name].itemsize < DTYPES[precision].itemsize for e in family.encoders)
    launched_sharded = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and work.processes > 1
    can_shard = work.processes > 1 and not _against_sharding(work, pins)
    options: dict[str, list[Any]] = {
        "precision": [precision],
        "quantize": ["none"] if is_full or pins.get("stream_from") == "disk" else ["none", "int8", "nf4"],
        "master_weights": ["fp32"] + ["bf16"] * (is_full and not _against_bf16_masters(work, precision)),
        "micro_batch": sorted({-(-work.rows // passes) for passes in range(1, work.rows + 1)}, reverse=True),
        "checkpointing": [0],
        "streamed_blocks": [0],
        "keep_attention": [False, True],
        "offload_activations": [False, True],
        "precompute_modulation": [False, True],
        "stream_from": ["ram", "disk"],
        "compact_weights": [False, True] if card.is_cpu and stored_small else [stored_small or encoders_small],
        "step_in_backward": [False] + [True] * (not _against_stepping_in_backward(work, precision, pins)),
        "shard": [True] if launched_sharded else [False] + [True] * can_shard,
        "compile": [False],
        "cuda_graphs": [False],
        "cache_latents": [not recipe.data.random_crop],
        "cache_text": [True],
        "stream_text_encoder": [False, True],
        "text_batch": _batches(work.captions, _LARGEST_BATCH, target),
        "encode_batch": _batches(work.pictures, _PIXELS_THAT_FILL_A_CARD // work.bucket.area, target),
        "sample_batch": _sample_batches(work, target),
        "vae_on_cpu": [False] if card.is_cpu else [False, True],
        "vae_tiling": [False, True],
        "tile_samples": [False, True],
    }
    if launched_sharded and "shard" not in pins and (reason := _against_sharding(work, pins)):
        raise BadInput(f"This is an FSDP launch, but {reason[0]}.", reason[1])
    levers = Levers(options | {key: [value] for key, value in pins.items()})
    if pins.get("cache_latents") and recipe.data.random_crop:
        levers.options["cache_latents"] = [False]
        levers.notes.append("memory.cache_latents is off: a random crop differs at every step.")
    if pins.get("cuda_graphs"):
        levers.options |= {"offload_activations": [False], "shard": [False], "stream_text_encoder": [False]}
    if precision == "fp16" and family.overflows_fp16:
        levers.notes.append(f"{family.title} is known to overflow in fp16. Prefer memory.precision=auto.")
    if family.training_caveat:
        levers.notes.append(family.training_caveat)
    return levers


def compiling_pays(work: Workload, target: Target, settings: Settings, step_seconds: float) -> bool:
    """Only on a CPU, where the gain has been measured, and only for a run whose passes all have one shape.

    With several shapes, the compiled code depends on which came first, and a resumed run would round differently.
    """
    recipe = work.recipe
    is_plain = recipe.method == "lora" and not (recipe.lora.dropout or recipe.lora.dora or settings.shard)
    is_dense = settings.quantize == "none" and not settings.compact_weights
    has_one_shape = not work.mixes_buckets and work.rows % min(settings.micro_batch, work.rows) == 0
    is_long = _COMPILED_GAIN * step_seconds * recipe.train.steps > 2 * _SECONDS_TO_COMPILE
    return target.card.is_cpu and is_plain and is_dense and has_one_shape and is_long


def _against_stepping_in_backward(work: Workload, precision: str, pins: dict[str, Any]) -> str | None:
    optimizer = work.recipe.optimizer
    reasons = {
        "it is for `method: full`": work.recipe.method != "full",
        "clipping needs all gradients at once (set optimizer.max_grad_norm to 0)": optimizer.max_grad_norm,
        "Prodigy needs all gradients at once": optimizer.name == "prodigy",
        "fp16 must be able to discard a step": precision == "fp16",
        "several processes must exchange gradients first": work.processes > 1,
        "micro-batches accumulate": work.passes(pins.get("micro_batch", work.rows)) > 1,
        "rows of different buckets have to be accumulated (set data.buckets to false)": work.accumulates(work.rows),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _precision(work: Workload, target: Target, pins: dict[str, Any]) -> str:
    if target.card.is_cpu:
        return "bf16" if work.recipe.method == "full" and pins.get("master_weights") == "bf16" else "fp32"
    if target.card.bf16:
        return "bf16"
    return "fp32" if work.family.overflows_fp16 else "fp16"


def _batches(count: int, most: int, target: Target) -> list[int]:
    """A CPU gains nothing from a batch, and singly its results never depend on what was batched together."""
    return [1] if target.card.is_cpu else sorted({max(1, min(count, most, _LARGEST_BATCH)), 1}, reverse=True)


def _sample_batches(work: Workload, target: Target) -> list[int]:
    sampling = work.class_images if work.missing_priors else work.samples
    most = _PIXELS_THAT_FILL_A_CARD // (sampling.width * sampling.height)
    return _batches(max(work.missing_priors, work.sample_count), most, target)


def _against_bf16_masters(work: Workload, precision: str) -> str | None:
    if work.recipe.optimizer.name == "prodigy":
        return "Prodigy's first steps are too small for them"
    return None if precision == "bf16" else f"the precision is {precision}, not bf16"


def _against_sharding(work: Workload, pins: dict[str, Any]) -> tuple[str, str] | None:
    if work.recipe.method == "full" and work.recipe.optimizer.name != "adamw":
        return f"{work.recipe.optimizer.name} does not work on sharded weights", "Set optimizer.name to adamw."
    if pins.get("streamed_blocks") or pins.get("compile"):
        return "sharded blocks cannot be streamed or compiled", "Leave memory.streamed_blocks and compile at auto."
    return None


def _refuse_impossible(work: Workload, target: Target, pins: dict[str, Any], precision: str) -> None:
    def refuse(key: str, reason: str, remedy: str = "Leave it at auto.") -> None:
        raise BadInput(f"memory.{key} cannot be {str(getattr(work.recipe.memory, key)).lower()}: {reason}.", remedy)

    is_full = work.recipe.method == "full"
    if precision == "bf16" and not target.card.bf16:
        refuse("precision", f"the {target.card.name} has no bf16")
    if is_full and pins.get("streamed_blocks"):
        refuse("streamed_blocks", "only frozen blocks are streamed, and `method: full` has none")
    if pins.get("quantize", "none") != "none" and (is_full or pins.get("stream_from") == "disk"):
        refuse("quantize", "`method: full` trains every weight" if is_full else "the files on disk are not quantised")
    if is_full and pins.get("master_weights") == "bf16" and (reason := _against_bf16_masters(work, precision)):
        refuse("master_weights", reason)
    if pins.get("step_in_backward") and (reason := _against_stepping_in_backward(work, precision, pins)):
        refuse("step_in_backward", reason)
    if pins.get("cuda_graphs"):
        others = ("streamed_blocks", "offload_activations", "shard", "compile", "stream_text_encoder")
        if target.card.is_cpu or is_full or work.recipe.lora.dropout or any(pins.get(key) for key in others):
            refuse(
                "cuda_graphs", "it takes a GPU and a LoRA without dropout, streaming, offloading, sharding or compiling"
            )
    if pins.get("shard") and work.processes == 1:
        refuse("shard", "there is only one process")
    if pins.get("shard") and (against := _against_sharding(work, pins)):
        refuse("shard", *against)
