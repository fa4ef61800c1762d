"""Compiling the repeated blocks. Blocks of one kind share their code."""

from collections.abc import Callable

import torch

# Per kind of block: with and without gradients, the first block, each width and layout, and one row or several.
_VARIANTS = 256


def compiled(forward: Callable, shapes_vary: bool) -> Callable:
    """With `shapes_vary`, the first compilation serves every bucket."""
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    limits = torch._dynamo.config
    limits.recompile_limit = max(limits.recompile_limit, _VARIANTS)
    limits.accumulated_recompile_limit = max(limits.accumulated_recompile_limit, _VARIANTS)
    shapes.use_duck_shape = False  # or a square first bucket would tie height to width
    inductor.fallback_random = True  # dropout then draws as on the plain path, and again in a replay
    return torch.compile(forward, dynamic=shapes_vary)
