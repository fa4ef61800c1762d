"""What `bench` and `check` run of Anima."""

from trainer.families.jobs import Job, Jobs

_FREE_OF_32_GB = 28.8

JOBS = Jobs(
    benchmarks=(Job("anima-24", "anima", 24),),
    checks=(
        Job("anima-4", "anima", 4, ram=_FREE_OF_32_GB),
        Job("anima-12-batch-4", "anima", 12, {"train": {"batch_size": 4}}, _FREE_OF_32_GB),
    ),
)
