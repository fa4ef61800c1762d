"""The CPU, to the planner."""

from typing import Any

from trainer.devices.backend import MIB, SLACK, Backend
from trainer.devices.cpu.scratch import cpu_scratch_bytes

_UNTRACED_SHARE = 0.02
"""Traces are held to within this of the allocator, on either side."""
_SMALL_HOST_TENSORS = 16 << 10
"""Token ids and tables, which a trace counts as the host's, and which here share the model's allocator."""


class CpuBackend(Backend):
    shares_host_memory = True
    queues_work = False
    keeps_count = False
    gains_from_batches = False
    replays_graphs = False
    is_fastest_in_fp32 = True
    attention_kernels = ()
    chunk_values = 1 << 17  # few enough to stay in the cache
    process_ram = 1024 * MIB
    measured_by = "The process's anonymous memory, read 50 times a second."

    def outside_allocator(self, context_bytes: int, processes: int) -> dict[str, int]:
        return {}

    def inside_allocator(self, tensor_bytes: int, convolution_bytes: int, autocast_bytes: int) -> dict[str, int]:
        return {SLACK: _SMALL_HOST_TENSORS + int(_UNTRACED_SHARE * tensor_bytes)}

    def scratch_bytes(self, func: Any, args: tuple, result: Any) -> int:
        return cpu_scratch_bytes(func, args, result)

    def workspace_bytes(self, func: Any, args: tuple, result: Any) -> int:
        return 0


HOST_BACKEND = CpuBackend()
