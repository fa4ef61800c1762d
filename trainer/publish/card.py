"""The model card. It is written for strangers, so it names nothing on this machine."""

import io
import re
from collections import Counter
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from trainer import run_files
from trainer.files import SAFETENSORS_SUFFIXES
from trainer.publish.templates import render
from trainer.recipe.schema import Recipe
from trainer.store.drawn import is_drawn
from trainer.store.folder import RunFolder
from trainer.store.record import Sample
from trainer.text import printable

_MOST_SAMPLES = 8


def card_text(folder: RunFolder, repo: str | None = None) -> str:
    """With `repo`, the usage snippet loads from that hub repository, and otherwise from the card's own folder."""
    record, samples = folder.record, shown_samples(folder)
    recipe, summary, triggers = record.launched_recipe(), record.summary, record.triggers
    assert summary
    return render(
        "card.md.j2",
        front_matter=_front_matter(recipe, summary["family"], triggers, samples),
        name=repo.split("/")[-1] if repo else folder.path.resolve().name,
        repo=repo,
        recipe=recipe,
        run=summary,
        edits=_edits(recipe),
        base=_hub_id(recipe.model),
        vae=_hub_id(recipe.base.vae),
        autoencoder_class=record.autoencoder_class,
        triggers=triggers,
        class_prompts=record.class_prompts,
        samples=samples,
        prompt=next(iter([*(sample.prompt for sample in samples), *triggers]), "a photo"),
        model_folder=run_files.MODEL,
        lora_file=run_files.DIFFUSERS_FILE,
        kohya_file=run_files.KOHYA_FILE if folder.is_ours(run_files.KOHYA_FILE) else None,
    )


def shown_samples(folder: RunFolder) -> list[Sample]:
    """The finished weights' samples that are still as they were drawn, one of each prompt before a second of any."""
    record = folder.record
    seen: Counter[str] = Counter()
    ranked = []
    for sample in record.samples:
        is_final = record.finished and sample.step == record.finished.step
        if is_final and is_drawn(folder.path / sample.name, sample.prompt, sample.seed):
            ranked.append((seen[sample.prompt], sample))
            seen[sample.prompt] += 1
    return [sample for _, sample in sorted(ranked, key=lambda pair: pair[0])[:_MOST_SAMPLES]]


def _edits(recipe: Recipe) -> bool:
    return any(source.references for source in recipe.data.sources)


def _hub_id(model: str | None) -> str | None:
    if not model or model.lower().endswith(SAFETENSORS_SUFFIXES) or Path(model).parent.exists():
        return None
    return model if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII) else None


def _front_matter(recipe: Recipe, family: str, triggers: list[str], samples: list[Sample]) -> str:
    def quoted(text: str) -> str:
        return DoubleQuotedScalarString(printable(text))

    lora = recipe.method == "lora"
    facts: dict[str, Any] = {
        "library_name": "diffusers",
        "pipeline_tag": "image-to-image" if _edits(recipe) else "text-to-image",
        "tags": ["fitbooth", family, *(["lora", "template:diffusion-lora"] if lora else ["dreambooth"])],
    }
    if base := _hub_id(recipe.model):
        facts |= {"base_model": quoted(base), "base_model_relation": "adapter" if lora else "finetune"}
    if triggers:
        facts["instance_prompt"] = quoted(triggers[0])
    if samples:
        facts["widget"] = [{"text": quoted(sample.prompt), "output": {"url": sample.name}} for sample in samples]
    yaml, text = YAML(), io.StringIO()
    yaml.width = 2**30  # a folded line could begin with the `---` that ends the front matter
    yaml.dump(facts, text)
    return text.getvalue()
