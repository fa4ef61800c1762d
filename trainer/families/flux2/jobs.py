"""What `bench` and `check` run of Flux.2 klein."""

from trainer.families.jobs import Job, Jobs

_4B, _9B = "flux2-klein-base-4b", "flux2-klein-base-9b"
_FREE_OF_32_GB = 28.8

JOBS = Jobs(
    benchmarks=(Job("flux2-klein-4b-24", _4B, 24),),
    checks=(
        Job("flux2-klein-4b-4", _4B, 4, ram=_FREE_OF_32_GB),
        Job("flux2-klein-9b-6", _9B, 6, ram=_FREE_OF_32_GB),
        Job("flux2-klein-9b-24-batch-2", _9B, 24, {"train": {"batch_size": 2}}, _FREE_OF_32_GB),
    ),
)
