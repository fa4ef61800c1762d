"""What `bench`, `check` and the manual's tables run of Stable Diffusion."""

from trainer.families.jobs import Job, Jobs

_DREAMBOOTH = {"method": "full", "prior": {"prompt": "a"}, "data": {"resolution": 512}}
_CHECKPOINTED = {"memory": {"checkpointing": "all"}}
_NOT_CHECKPOINTED = {"memory": {"checkpointing": "none"}}

JOBS = Jobs(
    benchmarks=(Job("sd15", "sd15"),),
    checks=(
        Job("sd15-4", "sd15", 4),
        Job("sd2-full-12", "sd21", 12, _DREAMBOOTH),
        Job("sd15-full-text-12", "sd15", 12, {**_DREAMBOOTH, "train": {"text_encoder": True}}),
    ),
    published=(
        (Job("SD 1.5 LoRA, 512 px, checkpointed", "sd15", sections=_CHECKPOINTED), "1.98 GiB (1)"),
        (Job("The same, not checkpointed", "sd15", sections=_NOT_CHECKPOINTED), "2.87 GiB (1)"),
    ),
)
XL_JOBS = Jobs(
    benchmarks=(Job("sdxl", "sdxl"),),
    checks=(
        Job("sdxl-8", "sdxl", 8),
        Job("sdxl-12-batch-4", "sdxl", 12, {"train": {"batch_size": 4}}),
        Job("sdxl-full-8", "sdxl", 8, {"method": "full", "optimizer": {"max_grad_norm": 0}}),
    ),
    published=(
        (Job("SDXL LoKr (ours: LoRA), 1024 px, checkpointed", "sdxl", sections=_CHECKPOINTED), "6.53 GiB (1)"),
        (Job("The same, not checkpointed", "sdxl", sections=_NOT_CHECKPOINTED), "13.03 GiB (1)"),
    ),
    mid_size_benchmark=Job("sdxl", "sdxl"),
)
