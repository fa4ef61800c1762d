"""An adapter apart from any model or file format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Self

from torch import Tensor

from trainer.weights import LazyTensor, fingerprint

ADAPTER = "default"
"""The name under which peft holds it."""


class LayerUpdate(ABC):
    """What an adapter does to one layer."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """All that it consists of, by role."""

    @abstractmethod
    def applied_to(self, weight: Tensor) -> Tensor:
        """From the layer's fp32 weight, as (outputs, inputs), to the adapted one."""

    @abstractmethod
    def scaled(self, strength: float) -> Self: ...

    @property
    @abstractmethod
    def is_additive(self) -> bool:
        """Whether it only adds to the weight. Only then can a file hold it at another strength."""

    @abstractmethod
    def differs_from(self, start: Self | None) -> bool:
        """Whether training has moved it from `start`, or from doing nothing."""


Adapter = dict[str, dict[str, LayerUpdate]]
"""By component, then by the layer's name in the module that `Family.build` gives."""


def updates_of(adapter: Adapter) -> Iterator[LayerUpdate]:
    return (update for layers in adapter.values() for update in layers.values())


def scaled(adapter: Adapter, strength: float) -> Adapter:
    return {
        component: {name: update.scaled(strength) for name, update in layers.items()}
        for component, layers in adapter.items()
    }


def is_finite(adapter: Adapter) -> bool:
    return all(bool(tensor.isfinite().all()) for update in updates_of(adapter) for tensor in update.tensors().values())


def has_learned(adapter: Adapter, start: Adapter) -> bool:
    return any(
        update.differs_from(start.get(component, {}).get(name))
        for component, layers in adapter.items()
        for name, update in layers.items()
    )


def named_tensors(adapter: Adapter) -> dict[str, LazyTensor]:
    return {
        f"{component}.{layer}.{role}": LazyTensor.of(tensor)
        for component, layers in adapter.items()
        for layer, update in layers.items()
        for role, tensor in update.tensors().items()
    }


def adapter_fingerprint(adapter: Adapter) -> str:
    return fingerprint(named_tensors(adapter))
