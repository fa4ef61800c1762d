"""Each of a plan's choices, and why it was made."""

from dataclasses import fields
from typing import Any

from trainer.memory.settings import Settings
from trainer.preflight.planning.basis import basis_lines
from trainer.preflight.planning.options import pinned
from trainer.preflight.planning.plan import Plan

_WHEN_ON = {
    "keep_attention": "attention is the most expensive part to recompute, and small to keep",
    "precompute_modulation": "these layers never see the picture, so they stay off the card",
    "stream_text_encoder": "the text encoder does not fit whole",
    "offload_activations": "checkpointing alone leaves too much on the card",
    "compact_weights": "frozen weights stay in their files' smaller type, which loses nothing",
    "step_in_backward": "all gradients at once would not fit",
    "shard": "each card holds a slice of the model",
    "compile": "the run is long enough to repay it; kept if it passes the trial",
    "channels_last": "may suit the convolutions; kept if it passes the trial",
    "cuda_graphs": "a step is bound by kernel launches; kept if it passes the trial",
    "vae_on_cpu": "the VAE does not fit on the card; slower, and exact",
    "tile_samples": "a whole sample cannot be decoded beside the model; the weights are not affected",
    "vae_tiling": "LOSSY: the VAE fits neither the card nor the host untiled",
}
_CHOSEN_TO_FIT = (
    *("micro_batch", "checkpointing", "streamed_blocks", "stream_from", "keep_attention"),
    *("encode_batch", "text_batch", "sample_batch"),
)
_WORTH_OFFERING = 0.05
_NEAREST = "part of the nearest plan, which is still too large"


def explained(plan: Plan) -> dict[str, Any]:
    """What a plan's table tells people, for its JSON."""
    work, card = plan.work, plan.target.card
    return {
        "model": {"title": work.family.title, "licence": work.family.licence},
        "steps": work.recipe.train.steps,
        "bucket": str(work.bucket),
        "shares_host_memory": card.backend.shares_host_memory,
        "choices": [{"key": key, "value": value, "why": why} for key, value, why in choices(plan)],
        "trade": trade(plan),
        "eight_bit_offer": eight_bit_offer(plan),
        "basis_lines": basis_lines(card, plan.settings),
    }


def choices(plan: Plan) -> list[tuple[str, str, str]]:
    """Key, value and reason. Keys that are off, and that nobody set, are left out."""
    values, pins, reasons = plan.memory.model_dump(), pinned(plan.work), _reasons(plan)
    rows = []
    for key in (each.name for each in fields(Settings)):
        reason = reasons.get(key)
        if key in pins:
            reason = (
                "set in the recipe" if pins[key] == getattr(plan.settings, key) else "impossible here; see the note"
            )
        if reason:
            rows.append((key, str(values[key]).lower(), reason))
    return rows


def trade(plan: Plan) -> str:
    """One line on what fitting has cost."""
    settings = plan.settings
    slower = []
    if settings.checkpointing:
        slower.append(f"recomputes {min(settings.checkpointing, plan.blocks)} of {plan.blocks} blocks")
    if settings.streamed_blocks:
        source = "RAM" if settings.stream_from == "ram" else "disk"
        slower.append(f"streams {min(settings.streamed_blocks, plan.blocks)} from {source}")
    speed = f"speed (it {' and '.join(slower)})"
    if plan.lossy:
        accuracy = f"accuracy ({', '.join(f'{key}={str(getattr(settings, key)).lower()}' for key in plan.lossy)})"
        return f"Traded: {accuracy}; {speed}." if slower else f"Traded: {accuracy}."
    return f"Nothing is lossy. Traded: {speed}." if slower else "Nothing is lossy. Nothing was traded."


def eight_bit_offer(plan: Plan) -> str | None:
    """One line on what an exact plan would gain from 8-bit products."""
    if not plan.int8_step_seconds:
        return None
    saved = 1 - plan.int8_step_seconds / plan.step_seconds
    if saved < _WORTH_OFFERING:
        return "memory.matmul=int8 would save little or no time on this card."
    return f"memory.matmul=int8 would save roughly {saved:.0%} of a step on this card, but it changes the numbers."


def _reasons(plan: Plan) -> dict[str, str | None]:
    settings, work, card = plan.settings, plan.work, plan.target.card
    reasons: dict[str, str | None] = {key: reason for key, reason in _WHEN_ON.items() if getattr(settings, key)}
    passes = work.passes(settings.micro_batch)
    against_fp16 = f"{work.family.title} overflows in fp16" if card.fp16 else "fp16 is broken or slow on it"
    precision = {
        "bf16": "the card computes in bf16",
        "fp16": "the card has no bf16; the loss is scaled",
        "fp32": "a CPU is fastest in fp32"
        if card.backend.is_fastest_in_fp32
        else f"the card has no bf16, and {against_fp16}",
    }
    reasons |= {
        "micro_batch": "the whole step in one pass"
        if passes == 1
        else f"{passes} passes a step are the fastest that fit",
        "checkpointing": f"the fastest count of {plan.blocks} that fits"
        if settings.checkpointing
        else "every activation fits",
        "cache_latents": "the VAE is gone before training"
        if settings.cache_latents
        else "pictures are encoded at each step",
        "cache_text": "frozen encoders are gone before training"
        if settings.cache_text
        else "captions are encoded at each step",
        "precision": precision[settings.precision],
    }
    if settings.streamed_blocks:
        reasons["streamed_blocks"] = "copied to the card as they are needed, to make room"
        reasons["stream_from"] = (
            "pinned RAM is the fastest source" if settings.stream_from == "ram" else "RAM is short; slower, and exact"
        )
    if settings.streamed_blocks and work.recipe.method == "full":
        reasons["streamed_blocks"] = "copied to the card with their optimizer state, updated there, and copied back"
        reasons["stream_from"] = "trained blocks live in RAM"
    if settings.quantize != "none":
        reasons["quantize"] = "LOSSY: no exact plan fits this card and host"
    if settings.matmul != "exact":
        reasons["matmul"] = "LOSSY: faster than expanding the int8 weights, and about as accurate"
        if "matmul" in pinned(work):
            reasons["quantize"] = "LOSSY: 8-bit products take their weights in this form"
    if settings.master_weights != "fp32":
        reasons["master_weights"] = "LOSSY: fp32 weights do not fit; updates are rounded stochastically"
    for key, phase in (("encode_batch", "encode_images"), ("text_batch", "encode_text"), ("sample_batch", None)):
        if getattr(settings, key) > 1 and (phase is None or phase in plan.phases):
            reasons[key] = "fits, and keeps the card busy"
    if not plan.fits:
        reasons |= {key: _NEAREST for key in _CHOSEN_TO_FIT if reasons.get(key)}
        reasons |= dict.fromkeys(plan.lossy, f"LOSSY: {_NEAREST}")
    return reasons
