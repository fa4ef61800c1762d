"""Compiling the repeated blocks. Blocks of one kind share their code."""

from collections.abc import Iterable

import torch

from trainer.memory.runner import BlockRunner

# Per kind of block: with and without gradients, the first block, each width, then a dynamic shape for buckets.
_VARIANTS = 128


def compile_blocks(runners: Iterable[BlockRunner]) -> None:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _VARIANTS)
    for runner in runners:
        runner.training_forward = torch.compile(runner.plain)


def why_no_compiler(device: torch.device) -> str | None:
    """Compiles one small function, and returns the reason if that fails."""
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:  # each backend has its own error for a missing toolchain
        return next(iter(str(error).strip().splitlines()), type(error).__name__)
    return None
