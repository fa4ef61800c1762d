"""README.md, the model card. It is written for strangers, so it names nothing on this machine."""

import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from trainer.files import SAFETENSORS_SUFFIXES, write_text
from trainer.publish.record import numbered_folders, read_summary
from trainer.publish.samples import Sample, samples_in
from trainer.publish.templates import render
from trainer.recipe.reader import read_recipe
from trainer.recipe.schema import Recipe
from trainer.terminal import printable

LORA_FILE = "pytorch_lora_weights.safetensors"
KOHYA_FILE = "lora.kohya.safetensors"
_MOST_SAMPLES = 8


def write_model_card(folder: Path) -> Path:
    write_text(folder / "README.md", card_text(folder))
    return folder / "README.md"


def card_text(folder: Path, repo: str | None = None) -> str:
    """With `repo`, the usage snippet loads from that hub repository, and otherwise from the card's own folder."""
    recipe, summary, samples = read_recipe(folder / "recipe.yaml"), read_summary(folder), shown_samples(folder)
    prompts = [source.prompt for source in recipe.data.sources if source.prompt]
    triggers = [recipe.data.trigger] if recipe.data.trigger else list(dict.fromkeys(prompts))
    return render(
        "card.md.j2",
        front_matter=_front_matter(recipe, summary["family"], triggers, samples),
        name=repo.split("/")[-1] if repo else folder.resolve().name,
        repo=repo,
        recipe=recipe,
        run=summary,
        base=_hub_id(recipe.model),
        vae=_hub_id(recipe.base.vae),
        triggers=triggers,
        samples=samples,
        prompt=next(iter([*(sample.prompt for sample in samples), *triggers]), "a photo"),
        lora_file=LORA_FILE,
        kohya_file=KOHYA_FILE if (folder / KOHYA_FILE).exists() else None,
    )


def shown_samples(folder: Path) -> list[Sample]:
    """The newest samples, with one of each prompt before a second of any."""
    for step_folder in reversed(numbered_folders(folder / "samples").values()):
        if samples := samples_in(step_folder):
            return sorted(samples, key=lambda sample: int(sample.path.stem.split("-")[1]))[:_MOST_SAMPLES]
    return []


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
        "pipeline_tag": "text-to-image",
        "tags": ["fitbooth", family, *(["lora", "template:diffusion-lora"] if lora else ["dreambooth"])],
    }
    if base := _hub_id(recipe.model):
        facts |= {"base_model": quoted(base), "base_model_relation": "adapter" if lora else "finetune"}
    if triggers:
        facts["instance_prompt"] = quoted(triggers[0])
    if samples:
        facts["widget"] = [{"text": quoted(sample.prompt), "output": {"url": sample.link}} for sample in samples]
    yaml, text = YAML(), io.StringIO()
    yaml.width = 2**30  # a folded line could begin with the `---` that ends the front matter
    yaml.dump(facts, text)
    return text.getvalue()
