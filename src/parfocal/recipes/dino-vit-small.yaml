# DINO on a ViT-S/16, as Graphcore trained it for 800 epochs of ImageNet. Add data.train=FOLDER.
extends: dino-vit-base
model: {name: vit_small_patch16_224}
train: {epochs: 800, batch_size: 1024}
optimizer: {lr: 2e-3}
schedule:
  - {kind: linear, end: 10 epochs - 1, start: 0, final: 1}
  - {kind: cosine, begin: 10 epochs, final_value: 1e-5}
dino:
  views: {global_area: [0.25, 1.0], local_area: [0.05, 0.25], local_crops: 10}
  head: {fixed_gain: false}
  teacher_temperature: 0.07
  temperature_warmup: 30 epochs
