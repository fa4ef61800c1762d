"""What `bench`, `check` and the manual's tables run of Flux.1."""

from trainer.families.jobs import Job, Jobs

_DEV = "flux1-dev"
_FREE_OF_32_GB = 28.8
_AT_512 = {"resolution": 512}
_IN_INT8, _IN_FP8 = {"memory": {"matmul": "int8"}}, {"memory": {"matmul": "fp8"}}
_IN_12_GB = Job("flux-12", _DEV, 12, ram=_FREE_OF_32_GB)

JOBS = Jobs(
    benchmarks=(
        Job("flux-80", _DEV, 80),
        Job("flux-24", _DEV, 24),
        Job("flux-matmul-int8-24", _DEV, 24, _IN_INT8),
        Job("flux-matmul-int8-80", _DEV, 80, _IN_INT8),
        Job("flux-matmul-fp8-80", _DEV, 80, _IN_FP8),
    ),
    checks=(
        _IN_12_GB,
        Job("flux-24", _DEV, 24, ram=_FREE_OF_32_GB),
        Job("flux-80", _DEV, 80),
        Job("flux-full-12", _DEV, 12, {"method": "full", "optimizer": {"name": "adafactor"}}, ram=_FREE_OF_32_GB),
        Job("flux-4", _DEV, 4, ram=_FREE_OF_32_GB),
        Job("flux-matmul-int8-12", _DEV, 12, _IN_INT8, ram=_FREE_OF_32_GB),
        Job("flux-matmul-fp8-24", _DEV, 24, _IN_FP8),
        Job("flux-text-24-batch-2", _DEV, 24, {"train": {"batch_size": 2, "text_encoder": True}}),
        Job("flux-prodigy-12", _DEV, 12, {"optimizer": {"name": "prodigy"}, "data": _AT_512}),
        Job("flux-disk-12", _DEV, 12, {"memory": {"stream_from": "disk"}}),
        Job("flux-nf4-12", _DEV, 12, {"memory": {"quantize": "nf4"}}),
        Job("flux-int8-24", _DEV, 24, {"memory": {"quantize": "int8"}}),
        Job("flux-full-80", _DEV, 80, {"method": "full"}),
    ),
    streamed=_IN_12_GB,
    published=(
        (
            Job(
                "Flux LoRA, 1024 px, rank 4, fp8 base (ours: int8)",
                _DEV,
                sections={"lora": {"rank": 4}, "memory": {"checkpointing": "all", "quantize": "int8"}},
            ),
            "fits 16 GB (2)",
        ),
        (
            Job(
                "Flux LoRA, 512 px, NF4 base",
                _DEV,
                sections={"data": _AT_512, "memory": {"checkpointing": "all", "quantize": "nf4"}},
            ),
            "10.4 GB (3)",
        ),
        (
            Job("The same, bf16 base", _DEV, sections={"data": _AT_512, "memory": {"checkpointing": "all"}}),
            "24.7 GB (3)",
        ),
    ),
    mid_size_benchmark=Job("flux", _DEV),
)
