# An SDXL LoRA of one subject.
# Any key can be changed on the command line (train.steps=800). docs/recipe.md lists them all.
model: stabilityai/stable-diffusion-xl-base-1.0
base: {variant: fp16}       # half the download
output_dir: runs/sdxl_lora
data:
  resolution: 1024
  sources:
    - images: photos        # or --images; NAME.txt beside a picture is its caption
      prompt: a photo of sks dog      # or --prompt; for pictures without a caption
lora:
  rank: 16
train:
  steps: 1000
  text_encoder: false       # true helps faces; CLIP then stays on the card
optimizer:
  lr: 1e-4
samples:
  prompts: [a photo of sks dog in a bucket]   # use your own subject's name
