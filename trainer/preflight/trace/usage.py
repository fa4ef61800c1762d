"""What a trace finds."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Cost:
    """What takes time."""

    flops: float = 0
    bytes_moved: float = 0
    """Read and written on the device."""
    operators: float = 0
    bytes_copied: float = 0
    """Between host and device."""
    int8_flops: float = 0
    fp8_flops: float = 0
    """Parts of `flops`."""

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.flops + other.flops,
            self.bytes_moved + other.bytes_moved,
            self.operators + other.operators,
            self.bytes_copied + other.bytes_copied,
            self.int8_flops + other.int8_flops,
            self.fp8_flops + other.fp8_flops,
        )

    def __mul__(self, factor: float) -> "Cost":
        return Cost(*(amount * factor for amount in vars(self).values()))

    def __sub__(self, other: "Cost") -> "Cost":
        return self + other * -1


class Product(NamedTuple):
    """Of two matrices."""

    rows: int
    summed: int
    columns: int
    is_backward: bool
    """The second matrix is not transposed, as a linear layer's weight is in forward."""


@dataclass(frozen=True)
class Usage:
    tensor_bytes: int = 0
    """The peak of live tensors on the device."""
    parts: dict[str, int] = field(default_factory=dict)
    """What that peak is made of: weights, gradients, optimizer, activations."""
    convolution_bytes: int = 0
    """How much higher the peak is if every convolution takes a workspace."""
    host_bytes: int = 0
    cost: Cost = Cost()
    other_cards: dict[str, int] = field(default_factory=dict)
    products: list[tuple[Product, int]] = field(default_factory=list)
    """Each with how often it was made."""

    def then(self, other: "Usage") -> "Usage":
        """One after the other, the first having been freed."""
        worst = max(self, other, key=lambda usage: usage.tensor_bytes)
        with_workspace = max(usage.tensor_bytes + usage.convolution_bytes for usage in (self, other))
        return replace(
            worst,
            convolution_bytes=with_workspace - worst.tensor_bytes,
            host_bytes=max(self.host_bytes, other.host_bytes),
            cost=self.cost + other.cost,
        )
