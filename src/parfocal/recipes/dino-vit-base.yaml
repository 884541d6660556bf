# DINO on a ViT-B/16, as Graphcore trained it for 100 epochs of ImageNet. Add data.train=FOLDER.
task: dino
model: {name: vit_base_patch16_224}
data:
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  resize: shortest
  crop_fraction: 0.875
train: {epochs: 100, batch_size: 256, epoch_rounding: floor}
optimizer:
  lr: 5e-4
  eps: 1e-5
  weight_decay: 0.04
  rules: [{match: [cls_token, pos_embed], decay_scale: 1}]
  clip: null
schedule:
  - {kind: linear, end: 10 epochs - 1, start: 0, final: 1}
  - {kind: cosine, begin: 10 epochs, final_value: 1e-6}
dino: {version: 1}
