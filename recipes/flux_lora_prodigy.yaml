# A Flux.1-dev LoRA whose learning rate Prodigy finds by itself.
# Any key can be changed on the command line (train.steps=800). docs/recipe.md lists them all.
model: black-forest-labs/FLUX.1-dev
output_dir: runs/flux_lora_prodigy
data:
  resolution: 512
  sources:
    - images: photos
      prompt: a photo of sks dog
lora:
  rank: 16
train:
  steps: 500
  batch_size: 4             # preflight splits this into as many passes as the card needs
optimizer:
  name: prodigy             # 16 bytes of state per trained weight, where 8-bit AdamW has 2
  lr: 1                     # a multiplier of Prodigy's estimate; metrics.jsonl logs the product
  schedule: cosine
samples:
  prompts: [a photo of sks dog in a bucket]
