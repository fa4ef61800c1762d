"""A kind of device: all that a plan needs to know of it, with none at hand."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

MIB = 1 << 20
GIB = 1 << 30
SLACK = "allocator slack"


@dataclass(frozen=True)
class Backend(ABC):
    shares_host_memory: ClassVar[bool]
    """Whether its tensors take the host's RAM."""
    queues_work: ClassVar[bool]
    """Whether it computes while the host launches kernels and copies."""
    keeps_count: ClassVar[bool]
    """Whether its allocator knows its peaks, and can be capped."""
    gains_from_batches: ClassVar[bool]
    replays_graphs: ClassVar[bool]
    is_fastest_in_fp32: ClassVar[bool]
    attention_kernels: ClassVar[tuple[str, ...]]
    """Members of torch's SDPBackend that may beat its own choice."""
    chunk_values: ClassVar[int]
    """How many values the optimizer works on at once."""
    process_ram: ClassVar[int]
    """For Python, the libraries and the data in flight."""
    measured_by: ClassVar[str]
    """How a run measures its peaks, for the report."""

    @abstractmethod
    def outside_allocator(self, context_bytes: int, processes: int) -> dict[str, int]:
        """Allowances for what a process holds on the device without torch's allocator knowing."""

    @abstractmethod
    def inside_allocator(self, tensor_bytes: int, convolution_bytes: int, autocast_bytes: int) -> dict[str, int]:
        """Allowances for what the allocator holds and no trace sees. `autocast_bytes` are autocast activations."""

    @abstractmethod
    def scratch_bytes(self, func: Any, args: tuple, result: Any) -> int:
        """What an operator is known to take and give back within one call."""

    @abstractmethod
    def workspace_bytes(self, func: Any, args: tuple, result: Any) -> int:
        """What it may take besides, if the library picks its hungriest kernel."""

    def stand_ins(self) -> AbstractContextManager:
        """Traces run on fake CPU tensors. Within this, they allocate as this device's kernels would."""
        return nullcontext()
