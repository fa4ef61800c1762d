"""The benchmark's cases."""

from dataclasses import replace

from trainer.bench.cases import Case
from trainer.families.parts.autoencoder import Size
from trainer.families.registry import families

Entry = tuple[Case, float | None]
"""A case, and the share of the uncheckpointed peak that it may use."""


def full_size() -> list[Case]:
    return [Case.of(job) for family in families() for job in family.jobs.benchmarks]


def entries(size: Size | None) -> list[Entry]:
    if size is None:
        return [(case, None) for case in full_size()]
    # At 512 px a mid-size model's activations outweigh its weights, as a real one's do at 1024.
    data = {"resolution": 512 if size == "mid" else 32}
    jobs = [job for family in families() if (job := family.jobs.mid_size_benchmark)]
    cases = [replace(Case.of(job), sections={"data": data}, size=size) for job in jobs]
    return [(case, None) for case in cases] + [(replace(case, name=f"{case.name}-tight"), 0.8) for case in cases]
