"""The processes of a run. With one, every method is trivial."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from trainer.devices.device import Device
from trainer.errors import BadInput, Failure
from trainer.recovery import Interrupt, Recoverable, Stopped

T = TypeVar("T")

# A process that fails ends the others by closing its connections, so no wait needs a limit that a phase could hit.
_PATIENCE = timedelta(days=30)


@dataclass(frozen=True)
class ProcessGroup:
    device: Device
    rank: int = 0
    size: int = 1
    control: Any = None
    """A CPU group for decisions, which must not wait for, or allocate on, the GPU."""

    @classmethod
    def join(cls, device: Device) -> "ProcessGroup":
        size = int(os.environ.get("WORLD_SIZE", "1"))
        if size == 1:
            return cls(device)
        from accelerate import PartialState

        if sys.platform == "linux" and os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        state = PartialState(cpu=device.torch_device.type == "cpu", timeout=_PATIENCE)
        if state.num_processes != size:
            raise BadInput(
                f"{size} processes were launched, but accelerate joined {state.num_processes}.",
                "Launch with one of the files in accelerate_configs/.",
            )
        # NCCL takes its memory at the first exchange, which would otherwise come when the card is fullest.
        distributed.all_reduce(torch.zeros(1, device=device.torch_device))
        return cls(device, state.process_index, size, distributed.new_group(backend="gloo", timeout=_PATIENCE))

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> list[T]:
        return list(items[self.rank :: self.size])

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            distributed.all_gather_object(values, value, group=self.control)
        except RuntimeError as error:
            raise Failure(
                f"Another process of this run has ended ({str(error).partition('. ')[0]}).",
                "Its own message says why. The last checkpoint is intact.",
            ) from None
        return values

    def together(self, work: Callable[[], T]) -> T:
        """Runs `work` everywhere and waits for all. A stop, a failure or a Recoverable on any is raised on all.

        `work` must not itself wait for other processes: one that failed could not be heard there.
        """
        problem: Exception | None = None
        try:
            result = work()
        except Interrupt:
            problem = Stopped()
        except Exception as error:
            problem = error if isinstance(error, Failure) else self.device.as_recoverable(error)
            if problem is None:
                raise
        for each in self.gather(problem):
            if isinstance(each, Recoverable):
                each.is_shared = True
            if each is not None:
                raise each
        return result

    def recoverable(self, error: Exception) -> Recoverable | None:
        recoverable = self.device.as_recoverable(error)
        return recoverable if recoverable and (self.size == 1 or recoverable.is_shared) else None

    def on_main(self, work: Callable[[], T]) -> T:
        """Runs `work` on the first process alone, and gives its result to all."""
        result: Any = self.together(lambda: work() if self.is_main else None)
        return self.gather(result)[0]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """In place, so that no bucket needs memory of its own."""
        if self.size > 1:
            for pending in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                pending.wait()

    def leave(self) -> None:
        if self.size > 1:
            self.gather(None)
            distributed.destroy_process_group()
