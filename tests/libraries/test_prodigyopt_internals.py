"""What we assume of prodigyopt's state, which we allocate, save and restore for it."""

import copy

import torch
from prodigyopt import Prodigy

TENSORS = {"p0", "s", "exp_avg", "exp_avg_sq"}
SCALARS = ("d", "d_max", "d_numerator", "k")


def descend(optimizer, steps):
    (values,) = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        values.grad = values - torch.arange(4.0)
        optimizer.step()
    return values


def test_state_that_is_laid_out_beforehand_is_used_in_place():
    values = torch.ones(4)
    ours, state = Prodigy([values]), {key: torch.zeros(4) for key in TENSORS} | {"p0": values.clone()}
    ours.state[values] = {"step": 0, **state}
    stock = Prodigy([torch.ones(4)])
    assert torch.equal(descend(ours, 9), descend(stock, 9))
    (expected,) = stock.state.values()
    assert expected.keys() == TENSORS | {"step"}
    assert [key for key in TENSORS if not torch.equal(state[key], expected[key])] == []


def test_four_scalars_and_those_tensors_are_all_that_a_resume_needs():
    first = Prodigy([torch.ones(4)], use_bias_correction=True)
    values = descend(first, 9).clone()
    assert first.param_groups[0]["d"] > first.param_groups[0]["d0"]
    resumed = Prodigy([values], use_bias_correction=True)
    resumed.state[values] = copy.deepcopy(next(iter(first.state.values()))) | {"step": 0}
    resumed.param_groups[0].update({key: first.param_groups[0][key] for key in SCALARS})
    assert torch.equal(descend(resumed, 5), descend(first, 5))
