"""What a traced pass's frozen products would cost in 8 bits, found without loading the model again."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from trainer.devices.backend import Backend
from trainer.memory import eight_bit
from trainer.memory.eight_bit import EightBitWeight
from trainer.preflight.trace.memo import remembered
from trainer.preflight.trace.tracer import Tracer
from trainer.preflight.trace.usage import Cost, Product


def change_in_cost(products: Sequence[tuple[Product, int]], kind: str, dtype: torch.dtype, backend: Backend) -> Cost:
    """Each product is traced both ways, and counted as often as it was made."""

    def trace() -> Cost:
        tracer, total = Tracer(backend), Cost()
        with tracer.tracing():
            for product, count in products:
                exact, rounded = (_cost(tracer, run) for run in _both_ways(product, kind, dtype))
                total += (rounded - exact) * count
        return total

    return remembered(Cost, ("8-bit products", products, kind, str(dtype), backend), trace)


def _both_ways(product: Product, kind: str, dtype: torch.dtype) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
    shape = (product.summed, product.columns) if product.is_backward else (product.columns, product.summed)
    width = eight_bit.rotation_width(kind, shape)
    packed = torch.empty(eight_bit.packed_bytes(shape), dtype=torch.uint8)
    weight = EightBitWeight.unpacked(packed, kind, shape, torch.empty(width, width, dtype=dtype) if width else None)
    rows = torch.empty(product.rows, product.summed, dtype=dtype)
    exact = partial(torch.mm, rows, torch.empty(product.summed, product.columns, dtype=dtype))
    return exact, partial(weight.input_gradient, rows) if product.is_backward else partial(weight.product, rows, None)


def _cost(tracer: Tracer, run: Callable[[], Tensor]) -> Cost:
    tracer.begin()
    run()
    return tracer.cost
