import json
import math
import random

import pytest
from PIL import Image, PngImagePlugin


class RunFolder:
    """A run's folder, as the training loop leaves it."""

    awkward = (
        '</h3></pre><script>document.title="ran"</script><img src=x> "q" \'s\' \\ {{ 7*7 }}\n---\n```\n'
        "# [a](http://a.test) | *b* &amp; $x$ 犬 🐕"
    )

    def __init__(self, path):
        self.path = path
        path.mkdir(parents=True)
        self.recipe()
        self.summary()

    def recipe(self, prompt="a photo of sks dog", **changes):
        recipe = {
            "model": "black-forest-labs/FLUX.1-dev",
            "output_dir": str(self.path),
            "data": {"resolution": 512, "sources": [{"images": str(self.path.parent / "photos"), "prompt": prompt}]},
        }
        (self.path / "recipe.yaml").write_text(json.dumps(recipe | changes, indent=2, ensure_ascii=False), "utf-8")

    def summary(self, **changes):
        summary = {
            "format": 1,
            "status": "finished",
            "family": "flux",
            "model_title": "Flux.1-dev",
            "step": 1000,
            "steps": 1000,
            "best_step": None,
            "device": "cpu",
            "budget_bytes": 12 * 2**30,
            "lossy": [],
            "memory": {"micro_batch": 2, "cache_text": True, "quantize": "none"},
            "data": ["5 pictures in 2 buckets"],
            "phases": {
                "encode_images": {"predicted_bytes": 300 * 2**20, "measured_bytes": None, "seconds": 4.0},
                "train": {"predicted_bytes": 11 * 2**30, "measured_bytes": 10.5 * 2**30, "seconds": 4000.0},
            },
            "measured_by": "a test's invention",
            "versions": {"torch": "2.13.0"},
        }
        (self.path / "summary.json").write_text(json.dumps(summary | changes))

    def metrics(self, count, best=500):
        noise = random.Random(0)
        with (self.path / "metrics.jsonl").open("w") as file:
            for step in range(1, count + 1):
                loss = 0.3 + 0.2 * math.exp(-4 * step / count) + noise.uniform(-0.1, 0.1)
                line = {"step": step, "loss": loss, "lr": 1e-4, "seconds": 1.5, "grad_norm": loss / 3}
                if step % 250 == 0:
                    line["validation_loss"] = 0.3 + ((step - best) / count) ** 2
                file.write(json.dumps(line) + "\n")

    def samples(self, step, prompts, count=1, colour=(200, 60, 60), size=(32, 32)):
        folder = self.path / "samples" / f"step-{step:06d}"
        folder.mkdir(parents=True)
        for index, prompt in enumerate(prompts):
            for k in range(count):
                text = PngImagePlugin.PngInfo()
                text.add_text("fitbooth", json.dumps({"prompt": prompt, "seed": k, "steps": 2, "guidance": 3.5}))
                Image.new("RGB", size, colour).save(folder / f"{index:02d}-{k}.png", pnginfo=text)


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "my dog")
