"""What `bench` and `check` run of FLUX 3."""

from trainer.families.jobs import Job, Jobs

_BASE = "flux3-klein-base"
_FREE_OF_32_GB = 28.8

JOBS = Jobs(
    benchmarks=(Job("flux3-klein-24", _BASE, 24),),
    checks=(
        Job("flux3-klein-6", _BASE, 6, ram=_FREE_OF_32_GB),
        Job("flux3-klein-24-batch-2", _BASE, 24, {"train": {"batch_size": 2}}, _FREE_OF_32_GB),
    ),
)
