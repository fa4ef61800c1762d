"""The benchmark's cases."""

from dataclasses import replace

from trainer.bench.cases import Case
from trainer.families.base import Size

Entry = tuple[Case, float | None]
"""A case, and the share of the uncheckpointed peak that it may use."""

FULL_SIZE = [
    Case("flux-80", "flux1-dev", 80),
    Case("flux-24", "flux1-dev", 24),
    Case("sdxl", "sdxl"),
    Case("sd15", "sd15"),
]


def entries(size: Size | None) -> list[Entry]:
    if size is None:
        return [(case, None) for case in FULL_SIZE]
    # At 512 px a mid-size model's activations outweigh its weights, as a real one's do at 1024.
    data = {"resolution": 512 if size == "mid" else 32}
    cases = [Case(name, model, None, {"data": data}, size) for name, model in (("flux", "flux1-dev"), ("sdxl", "sdxl"))]
    return [(case, None) for case in cases] + [(replace(case, name=f"{case.name}-tight"), 0.8) for case in cases]
