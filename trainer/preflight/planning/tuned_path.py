"""Which parts of the tuned path a run should try, and the memory to set aside for them."""

from dataclasses import replace

from trainer.devices.backend import MIB, Backend
from trainer.devices.cards import Card
from trainer.memory.settings import Settings
from trainer.preflight.planning.plan import Plan
from trainer.preflight.planning.timing import seconds
from trainer.preflight.trace.block_sizes import BlockSizes
from trainer.preflight.trace.usage import Cost, Usage
from trainer.preflight.workload import Workload

TUNED_KEYS = ("compile", "channels_last", "cuda_graphs")
"""The `memory` keys that a run's trial may turn off again."""
COMPILED_BLOCKS, GRAPH_POOL = "compiled blocks", "graph pool"
COMPILED_SHARE_OF_TIME = 0.85

_SECONDS_TO_START_COMPILING = 20
_SECONDS_PER_KIND_OF_BLOCK = 10
_SLOWER_FOR_ANY_SHAPE = 3
_PASSES_TO_JUDGE_A_PART = 10
_STEPS_THAT_REPAY_A_SMALL_GAIN = 500
_STEPS_THAT_REPAY_GRAPHS = 100
_LAUNCH_BOUND = 1.15
_COMPILED_SHARE_OF_ACTIVATIONS = 0.05
_AUTOTUNING_BYTES = 256 * MIB


def compiling_pays(work: Workload, settings: Settings, sizes: BlockSizes, step_seconds: float) -> bool:
    is_packed = settings.quantize != "none" or (
        settings.compact_weights and work.stored_dtypes[work.family.denoiser].itemsize < settings.dtype.itemsize
    )
    # A new shape may need the compiler again, and a step that has begun to update cannot fall back if that fails.
    cannot_fall_back = settings.step_in_backward and work.shapes_vary
    if (is_packed and settings.matmul == "exact") or settings.shard or cannot_fall_back:
        return False
    kinds = len({sizes.frozen[block.name] + sizes.trained[block.name] for block in sizes.blocks})
    compiling = _SECONDS_TO_START_COMPILING + kinds * _SECONDS_PER_KIND_OF_BLOCK
    if work.shapes_vary:
        compiling *= _SLOWER_FOR_ANY_SHAPE
    cost = compiling + _PASSES_TO_JUDGE_A_PART * step_seconds
    return (1 - COMPILED_SHARE_OF_TIME) * step_seconds * work.recipe.train.steps > cost


def repays_trying_attention(work: Workload) -> bool:
    return work.recipe.train.steps >= _STEPS_THAT_REPAY_A_SMALL_GAIN


def channels_last_may_pay(work: Workload, settings: Settings, sizes: BlockSizes) -> bool:
    is_long = work.recipe.train.steps >= _STEPS_THAT_REPAY_A_SMALL_GAIN
    return is_long and sizes.has_convolutions and work.recipe.method == "lora" and not settings.shard


def against_graphs(work: Workload, backend: Backend, settings: Settings) -> str | None:
    reasons = {
        "it takes a GPU": not backend.replays_graphs,
        "it is for a LoRA": work.recipe.method != "lora",
        "a replay cannot draw new dropout for a checkpointed block": work.recipe.lora.dropout,
        "blocks are streamed": settings.streamed_blocks,
        "activations are offloaded": settings.offload_activations,
        "the model is sharded": settings.shard,
        "a text encoder is streamed in every step": settings.stream_text_encoder and not settings.cache_text,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def replayed_share_of_time(cost: Cost, card: Card, precision: str) -> float:
    return seconds(replace(cost, operators=0), card, precision) / seconds(cost, card, precision)


def graphs_pay(work: Workload, card: Card, settings: Settings, cost: Cost) -> bool:
    if against_graphs(work, card.backend, settings) or work.recipe.train.steps < _STEPS_THAT_REPAY_GRAPHS:
        return False
    return _LAUNCH_BOUND * replayed_share_of_time(cost, card, settings.precision) < 1


def compiled_allowance(usage: Usage, backend: Backend) -> int:
    """The compiler saves other tensors than eager code does, and on a GPU it times its kernels on scratch memory."""
    scratch = 0 if backend.shares_host_memory else _AUTOTUNING_BYTES
    return int(_COMPILED_SHARE_OF_ACTIVATIONS * usage.parts.get("activations", 0)) + scratch


def room_for_tuning(plan: Plan) -> int:
    """How far a tuned pass may exceed the plain one's peak."""
    if "train" not in plan.phases:
        return plan.target.budget
    need = plan.phases["train"]
    set_aside = need.allowances.get(COMPILED_BLOCKS, 0) + need.allowances.get(GRAPH_POOL, 0)
    return plan.target.budget - need.device_bytes + set_aside
