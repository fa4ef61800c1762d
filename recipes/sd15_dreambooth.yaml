# DreamBooth as in the paper: all of SD 1.5's UNet and text encoder, with prior preservation.
# Any key can be changed on the command line (train.steps=800). docs/recipe.md lists them all.
model: stable-diffusion-v1-5/stable-diffusion-v1-5
output_dir: runs/sd15_dreambooth
method: full
data:
  resolution: 512
  sources:
    - images: photos
      prompt: a photo of sks dog
prior:                      # keeps other dogs from turning into yours; doubles the work of a step
  prompt: a photo of a dog
  count: 200                # generated before training
train:
  steps: 800
  text_encoder: true
  save_every: 200
  keep_checkpoints: 2       # each is about 6 GB
optimizer:
  lr: 2e-6
samples:
  prompts: [a photo of sks dog in a bucket, a photo of a dog]
  every: 200
