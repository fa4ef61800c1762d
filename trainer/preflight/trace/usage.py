"""What a trace finds."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Cost:
    """What takes time."""

    flops: float = 0
    bytes_moved: float = 0
    """Read and written on the device."""
    operators: float = 0
    bytes_copied: float = 0
    """Between host and device."""

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.flops + other.flops,
            self.bytes_moved + other.bytes_moved,
            self.operators + other.operators,
            self.bytes_copied + other.bytes_copied,
        )

    def __mul__(self, factor: float) -> "Cost":
        return Cost(self.flops * factor, self.bytes_moved * factor, self.operators * factor, self.bytes_copied * factor)

    def __sub__(self, other: "Cost") -> "Cost":
        return self + other * -1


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
