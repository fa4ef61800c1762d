"""The values that the planner may give each `memory` key, best first. A new key is a line here."""

import os
from dataclasses import dataclass, field, fields
from itertools import product
from typing import Any

from trainer.errors import BadInput
from trainer.memory.settings import DTYPES, Settings
from trainer.preflight.planning.eight_bits import against_eight_bits, refuse_impossible_matmul
from trainer.preflight.planning.target import Target
from trainer.preflight.planning.tuned_path import against_graphs
from trainer.preflight.trace.probes import ALL_BLOCKS
from trainer.preflight.workload import Workload

_PIXELS_THAT_FILL_A_CARD = 1024 * 1024
_LARGEST_BATCH = 8


@dataclass
class Options:
    values: dict[str, list[Any]]
    notes: list[str] = field(default_factory=list)

    def combinations(self, base: Settings, *keys: str) -> list[Settings]:
        """The last key varies fastest."""
        return [base.but(**dict(zip(keys, values, strict=True))) for values in product(*(self.values[k] for k in keys))]

    @property
    def first(self) -> Settings:
        return Settings(**{key: values[0] for key, values in self.values.items()})


def pinned(work: Workload) -> dict[str, Any]:
    """The keys that the user set."""
    values = {each.name: getattr(work.recipe.memory, each.name) for each in fields(Settings)}
    counts = {"none": 0, "all": ALL_BLOCKS}
    for key in ("checkpointing", "streamed_blocks"):
        values[key] = counts.get(values[key], values[key])
    return {key: value for key, value in values.items() if value != "auto"}


def options_for(work: Workload, target: Target) -> Options:
    recipe, family, card, pins = work.recipe, work.family, target.card, pinned(work)
    is_full, precision = recipe.method == "full", pins.get("precision") or _precision(work, target, pins)
    refuse_impossible_matmul(work, card, pins)
    _refuse_impossible(work, target, pins, precision)
    matmul = pins.get("matmul", "exact")
    stored_small = work.stored_dtypes[family.denoiser].itemsize < DTYPES[precision].itemsize
    encoders_small = any(work.stored_dtypes[e.name].itemsize < DTYPES[precision].itemsize for e in family.encoders)
    launched_sharded = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and work.processes > 1
    can_shard = work.processes > 1 and not _against_sharding(work, pins)
    values: dict[str, list[Any]] = {
        "precision": [precision],
        "quantize": ["none"] if is_full or pins.get("stream_from") == "disk" else ["none", "int8", "nf4"],
        "matmul": ["exact"],
        "master_weights": ["fp32", "bf16"] if is_full and not _against_bf16_masters(work, precision) else ["fp32"],
        "micro_batch": sorted({-(-work.rows // passes) for passes in range(1, work.rows + 1)}, reverse=True),
        "checkpointing": [0],
        "streamed_blocks": [0],
        "keep_attention": [False, True],
        "offload_activations": [False, True],
        "precompute_modulation": [False, True],
        "stream_from": ["ram"] if is_full else ["ram", "disk"],
        "compact_weights": [False, True]
        if card.backend.is_fastest_in_fp32 and stored_small
        else [stored_small or encoders_small],
        "step_in_backward": [False] if _against_stepping_in_backward(work, precision, pins) else [False, True],
        "shard": [False, True] if can_shard else [False],
        "compile": [False],
        "channels_last": [False],
        "cuda_graphs": [False],
        "cache_latents": [not recipe.data.random_crop],
        "cache_text": [True],
        "stream_text_encoder": [False, True],
        "text_batch": _batches(work.captions, _LARGEST_BATCH, target),
        "encode_batch": _batches(work.pictures, _PIXELS_THAT_FILL_A_CARD // work.bucket.area, target),
        "sample_batch": _sample_batches(work, target),
        "vae_on_cpu": [False] if card.backend.shares_host_memory else [False, True],
        "vae_tiling": [False, True],
        "tile_samples": [False, True],
    }
    if matmul != "exact":
        values["quantize"] = [matmul]
    elif card.int8_tops and "quantize" not in pins and not against_eight_bits(work, card, pins, "int8"):
        values["matmul"].append("int8")  # for a plan that has to store int8 anyway
    if launched_sharded and "shard" not in pins and (reason := _against_sharding(work, pins)):
        raise BadInput(f"This is an FSDP launch, but {reason[0]}.", reason[1])
    if launched_sharded:
        values["shard"] = [True]
    options = Options(values | {key: [value] for key, value in pins.items()})
    if pins.get("cache_latents") and recipe.data.random_crop:
        options.values["cache_latents"] = [False]
        options.notes.append("memory.cache_latents is off: a random crop differs at every step.")
    if is_full and pins.get("stream_from") == "disk":
        options.values["stream_from"] = ["ram"]
        options.notes.append("memory.stream_from is ram: trained blocks cannot be read from the model's files.")
    if pins.get("cuda_graphs"):
        options.values |= {"offload_activations": [False], "shard": [False]}
    if precision == "fp16" and family.overflows_fp16:
        options.notes.append(f"{family.title} is known to overflow in fp16. Prefer memory.precision=auto.")
    if precision == "fp16" and not card.fp16:
        options.notes.append(f"fp16 is broken or slow on the {card.name}. Prefer memory.precision=auto.")
    if matmul == "fp8":
        options.notes.append("fp8 rounds about three times as coarsely as int8. Prefer memory.matmul=int8.")
    if card.is_unknown:
        options.notes.append(f"The {card.name} is not in the table of cards, so times rest on the {card.like}'s rates.")
    if family.training_caveat:
        options.notes.append(family.training_caveat)
    return options


def against_streaming(work: Workload) -> str | None:
    if work.recipe.method != "full":
        return None
    if work.recipe.optimizer.name == "prodigy":
        return "Prodigy needs all trained weights at once"
    return "several processes shard a full fine-tune instead" if work.processes > 1 else None


def _against_stepping_in_backward(work: Workload, precision: str, pins: dict[str, Any]) -> str | None:
    optimizer = work.recipe.optimizer
    reasons = {
        "it is for `method: full`": work.recipe.method != "full",
        "clipping needs all gradients at once (set optimizer.max_grad_norm to 0)": optimizer.max_grad_norm,
        "Prodigy needs all gradients at once": optimizer.name == "prodigy",
        "fp16 must be able to discard a step": precision == "fp16",
        "several processes must exchange gradients first": work.processes > 1,
        "micro-batches accumulate": work.passes(pins.get("micro_batch", work.rows)) > 1,
        "captions of different lengths go in separate passes (set train.batch_size to 1)": (
            work.family.groups_by_caption_length and work.rows > 1
        ),
        "images of different buckets go in separate passes (set data.buckets to false)": work.accumulates(work.rows),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _precision(work: Workload, target: Target, pins: dict[str, Any]) -> str:
    if target.card.backend.is_fastest_in_fp32:
        return "bf16" if work.recipe.method == "full" and pins.get("master_weights") == "bf16" else "fp32"
    if target.card.bf16:
        return "bf16"
    return "fp16" if target.card.fp16 and not work.family.overflows_fp16 else "fp32"


def _batches(count: int, most: int, target: Target) -> list[int]:
    """Where a batch gains nothing, single items are better: their results never depend on what else was cached."""
    if not target.card.backend.gains_from_batches:
        return [1]
    return sorted({max(1, min(count, most, _LARGEST_BATCH)), 1}, reverse=True)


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
    if pins.get("matmul", "exact") != "exact":
        return "a sharded run has no trial to prove 8-bit products", "Leave memory.matmul at auto."
    if pins.get("streamed_blocks") or pins.get("compile"):
        return "sharded blocks cannot be streamed or compiled", "Leave memory.streamed_blocks and compile at auto."
    return None


def _refuse_impossible(work: Workload, target: Target, pins: dict[str, Any], precision: str) -> None:
    def refuse(key: str, reason: str, remedy: str = "Leave it at auto.") -> None:
        raise BadInput(f"memory.{key} cannot be {str(getattr(work.recipe.memory, key)).lower()}: {reason}.", remedy)

    is_full = work.recipe.method == "full"
    if precision == "bf16" and not target.card.bf16:
        refuse("precision", f"the {target.card.name} has no bf16")
    if pins.get("streamed_blocks") and (reason := against_streaming(work)):
        refuse("streamed_blocks", reason)
    if pins.get("quantize", "none") != "none" and (is_full or pins.get("stream_from") == "disk"):
        refuse("quantize", "`method: full` trains every weight" if is_full else "the files on disk are not quantised")
    if is_full and pins.get("master_weights") == "bf16" and (reason := _against_bf16_masters(work, precision)):
        refuse("master_weights", reason)
    if pins.get("step_in_backward") and (reason := _against_stepping_in_backward(work, precision, pins)):
        refuse("step_in_backward", reason)
    if pins.get("cuda_graphs") and (reason := against_graphs(work, target.card.backend, Settings(**pins))):
        refuse("cuda_graphs", reason)
    if pins.get("shard") and work.processes == 1:
        refuse("shard", "there is only one process")
    if pins.get("shard") and (against := _against_sharding(work, pins)):
        refuse("shard", *against)
