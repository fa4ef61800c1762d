"""What `bench` and `check` run of Krea 2."""

from trainer.families.jobs import Job, Jobs

_RAW = "krea2-raw"
_FREE_OF_32_GB = 28.8

JOBS = Jobs(
    benchmarks=(Job("krea2-80", _RAW, 80),),
    checks=(
        Job("krea2-6", _RAW, 6, ram=_FREE_OF_32_GB),
        Job("krea2-24-batch-2", _RAW, 24, {"train": {"batch_size": 2}}, _FREE_OF_32_GB),
    ),
)
