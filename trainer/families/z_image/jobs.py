"""What `bench` and `check` run of Z-Image."""

from trainer.families.jobs import Job, Jobs

_BASE = "z-image"
_FREE_OF_32_GB = 28.8

JOBS = Jobs(
    benchmarks=(Job("z-image-24", _BASE, 24),),
    checks=(
        Job("z-image-6", _BASE, 6, ram=_FREE_OF_32_GB),
        Job("z-image-24-batch-2", _BASE, 24, {"train": {"batch_size": 2}}, _FREE_OF_32_GB),
    ),
)
