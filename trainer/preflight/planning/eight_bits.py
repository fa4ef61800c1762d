"""Where 8-bit arithmetic is possible, and what it would save a plan that does without it."""

from dataclasses import replace
from typing import Any

from trainer.devices.cards import Card
from trainer.errors import BadInput
from trainer.memory import eight_bit
from trainer.preflight.planning.plan import Plan
from trainer.preflight.planning.timing import seconds
from trainer.preflight.trace.block_sizes import BlockSizes
from trainer.preflight.trace.products import change_in_cost
from trainer.preflight.workload import Workload

_FEWEST_TOKENS = 64
"""A product with fewer rows is taken for a modulation layer's."""


def against_eight_bits(work: Workload, card: Card, pins: dict[str, Any], kind: str) -> tuple[str, str] | None:
    """A reason and its remedy."""
    leave = "Leave memory.matmul at auto"
    if work.recipe.method == "full":
        return "it is for frozen weights, and `method: full` has none", f"{leave}, or set method=lora."
    if not can_multiply(card, kind):
        remedy = "Set memory.matmul=int8" if can_multiply(card, "int8") else leave
        also = ", and leave memory.quantize at auto" if "quantize" in pins else ""
        return f"the {card.name} has no {kind} matrix units", f"{remedy}{also}."
    if pins.get("quantize", kind) != kind:
        reason = f"it stores the weights in {kind}, and memory.quantize is {pins['quantize']}"
        return reason, "Leave memory.quantize at auto."
    if pins.get("stream_from") == "disk":
        return "the files on disk are not in its form", "Leave memory.stream_from at auto."
    if pins.get("shard"):
        return "a sharded run has no trial to prove its kernels", f"{leave}, or memory.shard."
    return None


def refuse_impossible_matmul(work: Workload, card: Card, pins: dict[str, Any]) -> None:
    kind = pins.get("matmul", "exact")
    if kind != "exact" and (against := against_eight_bits(work, card, pins, kind)):
        raise BadInput(f"memory.matmul cannot be {kind}: {against[0]}.", against[1])
    if pins.get("quantize") == "fp8" and kind != "fp8":
        raise BadInput(
            "memory.quantize cannot be fp8: that form is only for memory.matmul=fp8.",
            "Set memory.quantize=int8, which is as small and more accurate.",
        )


def int8_step_seconds(plan: Plan, sizes: BlockSizes) -> float | None:
    """Of an exact plan's step with `matmul: int8`, which would also stream less. None if that is not on offer."""
    work, settings, card = plan.work, plan.settings, plan.target.card
    if work.recipe.method != "lora" or settings.quantize != "none" or settings.shard or not card.int8_tops:
        return None
    usage, narrowest = plan.phases["train"].usage, max(_FEWEST_TOKENS, work.recipe.lora.rank)
    frozen = [
        (product, count)
        for product, count in usage.products
        if min(product.rows, product.summed, product.columns) > narrowest
        and eight_bit.suits((product.summed, product.columns))
    ]
    cost = replace(usage.cost, bytes_copied=0)  # mostly precomputed modulation's, which many steps share
    rounded = cost + change_in_cost(frozen, "int8", settings.dtype, card.backend)
    streamed = sizes.frozen_bytes(settings.streamed_blocks, settings.precompute_modulation)[1]
    in_blocks = sum(sizes.block_bytes(block.name, settings.precompute_modulation) for block in sizes.blocks)
    stored = work.stored_dtypes[work.family.denoiser] if settings.compact_weights else settings.dtype
    still_streamed = max(0, streamed - in_blocks * (1 - 1 / min(stored.itemsize, settings.dtype.itemsize)))
    before = seconds(cost, card, settings.precision, 2 * streamed, settings.stream_from == "disk")
    return plan.step_seconds * seconds(rounded, card, settings.precision, 2 * still_streamed) / before


def can_multiply(card: Card, kind: str) -> bool:
    """`kind` is a value of `memory.matmul`. A CPU has kernels for each, if slow ones."""
    rates = {"exact": card.fp32_tflops, "int8": card.int8_tops, "fp8": card.fp8_tflops}
    return card.backend.shares_host_memory or rates[kind] > 0
