"""What `bench` and `check` run of Qwen-Image 2.1."""

from trainer.families.jobs import Job, Jobs

_BASE = "qwen-image-2.1"
_FREE_OF_32_GB = 28.8

JOBS = Jobs(
    benchmarks=(Job("qwen-image-24", _BASE, 24),),
    checks=(
        Job("qwen-image-6", _BASE, 6, ram=_FREE_OF_32_GB),
        Job("qwen-image-24-batch-2", _BASE, 24, {"train": {"batch_size": 2}}, _FREE_OF_32_GB),
    ),
)
