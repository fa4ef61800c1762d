"""Running a pass on some path, for its results, its memory and its time. Nothing is learned from it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from trainer.devices.device import Device
from trainer.engine.trainee import Trainee
from trainer.engine.tuning import ExecutionPath, Tuner
from trainer.families.parts.component import Fields
from trainer.memory.settings import Settings
from trainer.run.trial.agreement import PassResult

_SAMPLED_VALUES = 4096
_VALUES_SENT_BACK = 1 << 20
_FP16_LOSS_SCALE = 1024.0
_NUDGE = 0.01
_LEAST_SECONDS_TIMED = 0.2
_MOST_PASSES_TIMED = 10


class TrialPasses:
    def __init__(
        self, trainee: Trainee, tuner: Tuner, device: Device, settings: Settings, rows: Sequence[Fields]
    ) -> None:
        self._trainee, self._tuner, self._device, self._settings, self._rows = trainee, tuner, device, settings, rows
        self._transport = trainee.networks.transport

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Within this, an adapter's all-zero matrices hold noise. Otherwise their partners would get no gradient."""
        generator, noise = self._transport.generator, torch.Generator().manual_seed(0)
        random_state, zeros = generator.get_state(), []
        if self._trainee.trains_adapter:
            zeros = [each.data for each in self._trainee.updater.parameters.values() if not each.any()]
        for values in zeros:
            values.copy_(torch.empty(values.shape).normal_(0, _NUDGE, generator=noise))
        # After an exception the trainee is given up unsaved, and the device may no longer answer.
        with torch.random.fork_rng(devices=[]):
            yield
        for values in zeros:
            values.zero_()
        self._trainee.updater.clear_gradients()
        generator.set_state(random_state)

    def observe(self, path: ExecutionPath) -> tuple[PassResult, int]:
        """The pass's results, and the most memory that it took."""
        self._tuner.switch(path)
        if self._trainee.updater.streamed and not self._copies_return_intact():
            raise RuntimeError("what was copied back to the host arrived wrong")
        self._warm_up()
        with self._device.watch_allocator() as watch, watch.phase("pass"):
            result = self._run(self._rows)
        return result, watch.peaks["pass"].reserved_bytes

    def off_by_a_rounding(self) -> PassResult:
        """On the path last observed."""
        factor = 1 + torch.finfo(self._settings.dtype).eps
        return self._run([row | {"noise": row["noise"] * factor} for row in self._rows])

    def seconds(self, path: ExecutionPath) -> float:
        """Of one pass on a path that has been observed."""
        self._tuner.switch(path)
        if path.cuda_graphs:
            self._warm_up()
        self._device.synchronize()
        started, count = perf_counter(), 0
        while not count or (perf_counter() - started < _LEAST_SECONDS_TIMED and count < _MOST_PASSES_TIMED):
            self._run(self._rows, sampled=False)
            self._device.synchronize()
            count += 1
        return (perf_counter() - started) / count

    def _copies_return_intact(self) -> bool:
        """A streamed block goes back to the host after its update, so no pass shows this."""
        transport, expected = self._transport, torch.arange(_VALUES_SENT_BACK, dtype=torch.float32)
        sent, arrived = transport.to_device(expected), transport.host_empty(expected.shape, expected.dtype, pinned=True)
        transport.start([(arrived, sent.neg_())])()
        sent.zero_()
        transport.finish()
        return torch.equal(arrived, -expected)

    def _warm_up(self) -> None:
        """Compiles and captures, on other values than are judged, so that a path that kept them would show."""
        self._run([row | {"noise": -row["noise"], "weight": 2 * row["weight"]} for row in self._rows], sampled=False)

    def _run(self, rows: Sequence[Fields], sampled: bool = True) -> PassResult:
        updater, gradients = self._trainee.updater, {}

        def sample(name: str, parameter: Tensor) -> None:
            if sampled and parameter.grad is not None:
                flat = parameter.grad.reshape(-1)
                stride = len(flat) // _SAMPLED_VALUES | 1  # odd, so that it visits every column
                gradients[name] = self._transport.to_host(flat[::stride].float())

        def sample_and_free(name: str, parameter: Any) -> None:
            sample(name, parameter)
            parameter.grad = None

        updater.clear_gradients()
        self._transport.generator.manual_seed(0)
        with ExitStack() as hooks:
            if self._settings.step_in_backward or updater.streamed:  # the card has no room for all gradients
                for name, parameter in updater.parameters.items():
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(partial(sample_and_free, name)))
            loss = self._trainee.accumulate([rows], _FP16_LOSS_SCALE if self._settings.precision == "fp16" else 1.0)
        for name, parameter in updater.parameters.items():
            sample(name, parameter)
        updater.clear_gradients()
        return PassResult(loss.item(), gradients)
