"""Writing checkpoints and the final weights."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.engine.defaults import training_side
from trainer.engine.trainee import Trainee
from trainer.errors import Failure
from trainer.formats.kohya import write_kohya
from trainer.formats.lora_files import DIFFUSERS_FILE, KOHYA_FILE, lora_metadata, read_lora, write_diffusers
from trainer.lora.adapter import Adapter
from trainer.models.merging import without_fp8
from trainer.models.model import Model
from trainer.models.opening import open_model
from trainer.models.saving import save_pipeline
from trainer.recipe.schema import Recipe
from trainer.run.checkpoints import STATE_FILES
from trainer.run.folder import RunFolder
from trainer.run.journal import Journal
from trainer.run.world import World
from trainer.weights import LazyTensor, Weights, write_safetensors, writing_order


class Outputs:
    def __init__(
        self, recipe: Recipe, model: Model, trainee: Trainee, folder: RunFolder, identity: dict[str, Any], world: World
    ) -> None:
        self._recipe, self._model, self._trainee = recipe, model, trainee
        self._folder, self._identity, self._world = folder, identity, world
        self._is_sharded = any(slab.is_sharded for slab in trainee.updater.slabs)
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future | None = None

    def checkpoint(self, step: int, scalars: dict[str, Any], journal: Journal) -> None:
        """A LoRA's is copied to the host and written while training goes on. A whole model's is streamed."""
        self.wait()
        trainee, checkpoints, is_lora = self._trainee, self._folder.checkpoints, self._recipe.method == "lora"
        state = trainee.lazy_state()
        weights = {} if is_lora else {name: state.pop(name) for name in trainee.updater.parameters}
        if not self._world.is_main:
            self._read_along(weights, state)
            return
        adapter = trainee.adapter() if is_lora else {}
        state = {name: LazyTensor.of(tensor.read()) for name, tensor in state.items()} if is_lora else state

        def write_files(folder: Path) -> None:
            for name, tensors in zip(STATE_FILES, (weights, state), strict=True):
                if tensors:
                    write_safetensors(folder / name, tensors)
            if adapter:
                write_diffusers(folder / DIFFUSERS_FILE, adapter, self._model.family, self._metadata())

        def write() -> None:
            journal.flush()
            checkpoints.write(step, self._identity, scalars, write_files)
            checkpoints.prune(self._recipe.train.keep_checkpoints, journal.best_step(), self._identity)
            journal.publish("running")

        if is_lora:
            self.in_background(write)
        else:
            write()

    def in_background(self, work: Callable[[], None]) -> None:
        self.wait()
        self._writing = self._writer.submit(work)

    def poll(self) -> None:
        """Raises what went wrong in the background, such as a full disk."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self._writer.shutdown()

    def finish(self, step: int) -> None:
        """Writes the final weights, having checked them, and checks that they load."""
        self.wait()
        if self._recipe.method == "lora":
            self._world.on_main(lambda: self._write_lora(step))
            return
        with self._trainee.updater.averaged():
            state = self._trainee.lazy_state()
            weights = {name: state[name] for name in self._trainee.updater.parameters}
            self._check_model(weights)
            if self._world.is_main:
                self._write_model(weights, step)
            else:
                self._read_along(*self._by_component(weights).values())

    def _write_lora(self, step: int) -> None:
        adapter, family, folder = self._trainee.adapter(), self._model.family, self._folder.path
        _check_learned(*_judge(adapter, self._trainee.start))
        write_diffusers(folder / DIFFUSERS_FILE, adapter, family, self._metadata())
        write_kohya(folder / KOHYA_FILE, adapter, family, self._metadata(), self._model.weights)
        read_lora(folder / DIFFUSERS_FILE, family)
        self._folder.mark_finished(self._identity, step, [DIFFUSERS_FILE, KOHYA_FILE])

    def _check_model(self, weights: Weights) -> None:
        family, is_finite, has_changed = self._model.family, True, False
        for component, tensors in self._by_component(weights).items():
            base = self._model.weights_for(component, family.skeleton(component))
            for name, tensor in tensors.items():
                values = tensor.read()
                is_finite &= bool(values.isfinite().all())
                has_changed = has_changed or not torch.equal(values, base[name].read().to(values))
        _check_learned(is_finite, has_changed)

    def _write_model(self, weights: Weights, step: int) -> None:
        path = self._folder.path / "model"
        save_pipeline(without_fp8(self._model), path, self._by_component(weights))
        saved = open_model(str(path))
        for component in saved.family.components:
            saved.weights_for(component, saved.family.skeleton(component))
        self._folder.mark_finished(self._identity, step, [path.name])

    def _by_component(self, weights: Weights) -> dict[str, Weights]:
        found = {
            component: {
                name.removeprefix(f"{component}."): t for name, t in weights.items() if name.startswith(f"{component}.")
            }
            for component in self._model.family.components
        }
        return {component: tensors for component, tensors in found.items() if tensors}

    def _read_along(self, *files: Weights) -> None:
        """The first process can gather a sharded tensor only while the others do."""
        for tensors in files if self._is_sharded else ():
            for name in writing_order(tensors):
                tensors[name].read()

    def _metadata(self) -> dict[str, str]:
        recipe, family = self._recipe, self._model.family
        trigger = recipe.data.trigger or recipe.data.sources[0].prompt
        return lora_metadata(
            family, recipe.model, trigger, recipe.output_dir.resolve().name, training_side(recipe.data, family)
        )


def _judge(adapter: Adapter, start: Adapter) -> tuple[bool, bool]:
    """Whether it is finite, and whether it does anything that `start` did not."""
    is_finite, has_changed = True, False
    for component, layers in adapter.items():
        for name, update in layers.items():
            is_finite &= all(bool(part.isfinite().all()) for part in vars(update).values() if part is not None)
            before = start.get(component, {}).get(name)
            untrained: Tensor = torch.zeros_like(update.up.flatten(1))
            if before is not None:
                untrained[:, : before.rank] = before.up.flatten(1)
            has_changed = has_changed or not _same(update.up.flatten(1), untrained)
    return is_finite, has_changed


_same = partial(torch.allclose, rtol=1e-7, atol=0)


def _check_learned(is_finite: bool, has_changed: bool) -> None:
    if not is_finite:
        raise Failure("The trained weights are not finite, so they were not saved.", "Lower optimizer.lr.")
    if not has_changed:
        raise Failure(
            "Training changed nothing, so no weights were saved.",
            "Every step was skipped or had a rate of zero. Check train.steps against optimizer.warmup_steps.",
        )
