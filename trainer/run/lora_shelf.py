"""The files in a run's `loras` folder, and what every file of its LoRA says about itself."""

import json
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from trainer import run_files
from trainer.adapters.adapter import Adapter
from trainer.data.catalog import Catalog
from trainer.engine.defaults import training_side
from trainer.formats.lora_files import lora_metadata, read_lora
from trainer.formats.tool_file import write_tool_file
from trainer.memory.settings import DTYPES
from trainer.models.model import Model
from trainer.preflight.workload import Workload
from trainer.store.amendments import epoch_of
from trainer.store.folder import RunFolder
from trainer.store.record import SavedLora
from trainer.store.trained import BASE_IDENTITY, base_identity

# Captions in prose would otherwise put the whole data set into every file's header.
_MOST_TAGS = 1000


@dataclass(frozen=True)
class LoraShelf:
    """For the first process only."""

    work: Workload
    model: Model
    catalog: Catalog
    folder: RunFolder
    identity: dict[str, Any]

    def lacks(self, step: int) -> bool:
        """Whether a checkpoint never got its file. One that the user has taken away is not missed."""
        record = self.folder.record
        was_amended = any(amendment.step == step for amendment in record.amendments)  # its captions are gone
        return not was_amended and all(saved.step != step for saved in record.loras)

    def save(self, adapter: Adapter, step: int) -> None:
        saved = self._write(adapter, step, is_final=False)
        self.folder.update(loras=[*(each for each in self.folder.record.loras if each.step < step), saved])

    def save_final(self, adapter: Adapter, step: int) -> None:
        self.folder.update(final_lora=self._write(adapter, step, is_final=True))

    def restore_final(self, step: int) -> None:
        """For a finished run, whose file has been moved away, or is wanted under another name or type."""
        recipe, folder, saved = self.work.recipe, self.folder, self.folder.record.final_lora
        name = self._free_name(None)
        if (
            saved
            and (saved.name, saved.step, saved.dtype) == (name, step, recipe.lora.save_as)
            and folder.is_ours(name)
        ):
            return
        if folder.is_ours(run_files.DIFFUSERS_FILE):
            self.save_final(read_lora(folder.path / run_files.DIFFUSERS_FILE, self.model.family), step)

    def metadata(self, step: int, title: str | None = None) -> dict[str, str]:
        recipe, family = self.work.recipe, self.model.family
        trigger, side = ", ".join(self.catalog.triggers), training_side(recipe.data, family)
        tags = dict(islice(self.catalog.tag_frequency.items(), _MOST_TAGS))
        return lora_metadata(family, recipe.model, trigger, title or recipe.run_name, side) | {
            "ss_steps": str(step),
            "ss_epoch": str(self._epoch(step)),
            "ss_max_train_steps": str(recipe.train.steps),
            "ss_num_epochs": str(self._epoch(recipe.train.steps)),
            "ss_tag_frequency": json.dumps({"subject": tags}),
            BASE_IDENTITY: base_identity(self.identity),
        }

    def _write(self, adapter: Adapter, step: int, is_final: bool) -> SavedLora:
        name, dtype = self._free_name(None if is_final else step), self.work.recipe.lora.save_as
        with self.folder.owned.writing(name) as hidden:
            # A1111 calls a LoRA by the name in its metadata, so each file needs its own.
            metadata = self.metadata(step, hidden.stem)
            write_tool_file(hidden, adapter, self.model.family, metadata, DTYPES[dtype], self.model.weights)
        return SavedLora(name, step, self._epoch(step), dtype)

    def _free_name(self, step: int | None) -> str:
        """A name that holds a file of the user's is passed over."""
        names = (run_files.lora_name(self.work.recipe.run_name, step, copy) for copy in count(1))
        self.folder.check_place(run_files.LORAS)
        return next(name for name in names if not self.folder.owned.is_in_the_way(name))

    def _epoch(self, step: int) -> int:
        return epoch_of(step, self.work.steps_per_epoch, self.folder.record.amendments)
