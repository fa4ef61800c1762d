"""The learning rate as a function of the step, so that it has no state and no dependence on the process count."""

from collections.abc import Callable

import torch

from trainer.recipe.schema import Optimizer


def rate_multiplier(optimizer: Optimizer, steps: int) -> Callable[[int], float]:
    """diffusers' schedules, by zero-based step."""
    from diffusers.optimization import get_scheduler

    name = "constant_with_warmup" if optimizer.schedule == "constant" else optimizer.schedule
    # The polynomial schedule ends at 1e-7, and insists on starting above that.
    carrier = torch.optim.SGD([torch.zeros(0)], lr=max(optimizer.lr or 1.0, 2e-7))
    scheduler = get_scheduler(
        name,
        carrier,
        num_warmup_steps=optimizer.warmup_steps,
        num_training_steps=steps,
        num_cycles=optimizer.cycles,
        power=optimizer.power,
    )
    return scheduler.lr_lambdas[0]
