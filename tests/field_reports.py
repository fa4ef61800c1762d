"""Three kinds of job that have failed for users of the diffusers scripts, as those scripts' flags."""

SCRIPTS = ["train_dreambooth_lora_flux.py", "train_dreambooth_lora_flux.py", "train_dreambooth.py"]

_FLUX_AT_BATCH_2_WITH_ITS_TEXT_ENCODER = """
    --instance_prompt "a sks teapot" --resolution 1024 --rank 16 --train_text_encoder --guidance_scale 1
    --train_batch_size 2 --max_train_steps 500 --num_train_epochs 7 --checkpoints_total_limit 1
    --use_8bit_adam --learning_rate 5e-4 --lr_scheduler cosine --lr_warmup_steps 0
    --cache_latents --gradient_checkpointing --mixed_precision bf16
"""
_FLUX_WITH_PRODIGY_SAMPLES_AND_AN_UPLOAD = """
    --instance_prompt="a sks teapot" --validation_prompt="a sks teapot on the moon" --validation_epochs=25
    --resolution=512 --train_batch_size=2 --gradient_accumulation_steps=4 --max_train_steps=300 --guidance_scale=1
    --optimizer=prodigy --learning_rate=1 --mixed_precision=bf16 --push_to_hub --report_to=wandb
"""
_A_FORKS_FULL_DREAMBOOTH_WITH_CLASS_IMAGES = """
    --instance_prompt="a sks etching" --class_prompt="an etching" --with_prior_preservation
    --resolution=512 --train_batch_size=1 --max_train_steps=16000 --save_interval=2000 --save_min_steps=4000
    --use_8bit_adam --learning_rate=5e-6 --gradient_checkpointing --mixed_precision=fp16
"""
FLAGS = [
    _FLUX_AT_BATCH_2_WITH_ITS_TEXT_ENCODER,
    _FLUX_WITH_PRODIGY_SAMPLES_AND_AN_UPLOAD,
    _A_FORKS_FULL_DREAMBOOTH_WITH_CLASS_IMAGES,
]
