# A Flux.1-dev LoRA of one subject. Preflight fits it to any card from 4 GB up.
# Any key can be changed on the command line (train.steps=800). docs/recipe.md lists them all.
model: black-forest-labs/FLUX.1-dev   # gated: accept its licence on the hub, then `hf auth login`
output_dir: runs/flux_lora
data:
  resolution: 1024          # 512 is about four times faster a step, and often enough for a face or a pet
  sources:
    - images: photos        # or --images; NAME.txt beside a picture is its caption
      prompt: a photo of sks dog      # or --prompt; for pictures without a caption
lora:
  rank: 16                  # a higher rank holds more detail, in a larger file
train:
  steps: 1000
  save_every: 250
optimizer:
  lr: 1e-4
samples:
  prompts: [a photo of sks dog in a bucket]   # use your own subject's name
  every: 250
