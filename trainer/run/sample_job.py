"""The `sample` command's work."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from PIL import Image

from trainer.engine.defaults import text_options
from trainer.errors import BadInput, DoesNotFit
from trainer.files import appearing_whole, remove_whole
from trainer.formats.lora_files import read_lora
from trainer.formats.metadata import public_name
from trainer.lora.mixing import mix
from trainer.memory.transport import Transport, transport_for
from trainer.models.model import Model
from trainer.models.opening import open_model
from trainer.preflight.allowances import allocator_budget
from trainer.preflight.generation import GenerationPlan, plan_generation
from trainer.preflight.machine import wants_gpu
from trainer.preflight.target import Target, described_target, present_target
from trainer.preflight.workload import Workload
from trainer.recipe.schema import Memory, Recipe
from trainer.run import device as devices
from trainer.run.generation import Generation
from trainer.run.pictures import Picture
from trainer.run.setbacks import as_setback
from trainer.run.world import World
from trainer.seeds import digest
from trainer.terminal import say

_SHEET_CELL = 256
_MOST_ON_A_SHEET = 1024


@dataclass(frozen=True)
class SampleJob:
    """The recipe gives the model, the `samples` and `memory` sections, and the folder to draw into."""

    recipe: Recipe
    loras: Sequence[tuple[Path, float]] = ()
    vram: Sequence[float] = ()

    def dry_run(self) -> GenerationPlan:
        targets = [described_target(memory) for memory in self._memory_by_card()]
        return plan_generation(self._workload(planning=True)[0], targets)

    def run(self) -> None:
        recipe, (work, model) = self.recipe, self._workload(planning=False)
        cards, targets = self._cards()
        plan = plan_generation(work, targets)
        if plan.excess:
            raise plan.refusal()
        try:
            recipe.output_dir.mkdir(parents=True, exist_ok=True)
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise BadInput(f"{recipe.output_dir} cannot be written: {error.strerror}.", "Give another --out.") from None
        try:
            self._draw(work, model, plan, cards)
        except RuntimeError as error:
            if as_setback(error) is None:
                raise
            remedy = "Close other programs that use the GPU, or give a lower --vram. The same command goes on."
            raise DoesNotFit("The GPU ran out of memory.", remedy) from None

    def _draw(self, work: Workload, model: Model, plan: GenerationPlan, cards: list[torch.device]) -> None:
        recipe, used = self.recipe, {0, *plan.cards.values()} - {None}
        devices.take(cards[0])
        for index, (card, target) in enumerate(zip(cards, plan.targets, strict=True)):
            if index in used:
                devices.cap_allocator(card, allocator_budget(target), always=bool(self.vram))
        transports: dict[int | None, Transport | None] = {i: transport_for(c) for i, c in enumerate(cards) if i in used}
        facts = {
            "model": public_name(recipe.model),
            "loras": [{"name": path.resolve().name, "strength": strength} for path, strength in self.loras],
            "precision": plan.settings.precision,
        }
        first = transports[0]
        assert first
        scratch, places = (
            recipe.output_dir / ".fitbooth-cache",
            {name: transports.get(i) for name, i in plan.cards.items()},
        )
        generation = Generation(
            model,
            work.samples,
            text_options(recipe.data),
            plan.settings,
            first,
            scratch,
            work.start,
            False,
            places,
            facts,
        )
        identity = digest(generation.identity(), plan.settings.precision)
        pictures = self._pictures(identity)
        missing = [picture for picture in pictures if not picture.path.exists()]
        say(f"Drawing {len(missing)} pictures; {len(pictures) - len(missing)} are there already.")
        if missing:
            generation.draw("Denoising", missing, World(cards[0]))
        with suppress(FileNotFoundError):
            remove_whole(scratch)
        sheet = recipe.output_dir / f"contact-sheet-{digest(identity, [each.path.name for each in pictures])[:6]}.jpg"
        _write_contact_sheet(sheet, [picture.path for picture in pictures[:_MOST_ON_A_SHEET]])
        say(f"Done. {sheet} shows them together.")

    def _workload(self, planning: bool) -> tuple[Workload, Model]:
        model = open_model(self.recipe.model, self.recipe.base, planning)
        adapter = mix([(read_lora(path, model.family), strength) for path, strength in self.loras])
        work = Workload.of(self.recipe, model)
        return replace(work, start=adapter, captions=len(self.recipe.samples.prompts)), model

    def _cards(self) -> tuple[list[torch.device], list[Target]]:
        sizes = self._memory_by_card()
        available = torch.cuda.device_count() if wants_gpu() else 0
        if len(sizes) > max(available, 1):
            raise BadInput(
                f"--vram is given {len(sizes)} times, and this machine has {available} GPUs.",
                "Give it once for each card, or add --dry-run to see the plan.",
            )
        cards = [torch.device("cuda", index) for index in range(len(sizes))] if available else [torch.device("cpu")]
        return cards, [present_target(memory, card.index) for card, memory in zip(cards, sizes, strict=True)]

    def _memory_by_card(self) -> list[Memory]:
        return [self.recipe.memory.but(vram=size) for size in self.vram] or [self.recipe.memory]

    def _pictures(self, identity: str) -> list[Picture]:
        """A name depends on all that decides its picture, and on nothing else, such as the prompt's place in a list."""
        samples, pictures = self.recipe.samples, []
        for prompt in dict.fromkeys(samples.prompts):
            words = re.sub(r"[^a-z0-9]+", "-", prompt.lower())[:40].strip("-") or "picture"
            for seed in range(samples.seed or 0, (samples.seed or 0) + samples.count):
                name = f"{words}-{seed}-{digest(identity, prompt)[:8]}.png"
                pictures.append(Picture(self.recipe.output_dir / name, prompt, seed))
        return pictures


def _write_contact_sheet(path: Path, pictures: list[Path]) -> None:
    with Image.open(pictures[0]) as first:
        shrink = min(1.0, _SHEET_CELL / max(first.size))
        width, height = round(first.width * shrink), round(first.height * shrink)
    columns = math.ceil(math.sqrt(len(pictures)))
    sheet = Image.new("RGB", (columns * width, -(-len(pictures) // columns) * height), "white")
    for index, each in enumerate(pictures):
        with Image.open(each) as picture:
            sheet.paste(
                picture.resize((width, height), Image.Resampling.LANCZOS),
                (index % columns * width, index // columns * height),
            )
    with appearing_whole(path) as hidden:
        sheet.save(hidden, "JPEG", quality=90)
