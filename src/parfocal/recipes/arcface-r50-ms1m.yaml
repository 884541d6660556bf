# ArcFace on an IResNet-50, as PLSC trains it on MS1M-v3 with 8 devices. Add data.train=FOLDER.
task: recognize
model: {name: iresnet50}
train: {epochs: 20, batch_size: 1024, norm_batch: 128}
optimizer:
  name: sgd
  lr: 0.1
  weight_decay: 5e-4
  no_decay: []
  clip: {norm: 5.0, scope: group, max_factor: 1.0e+9}  # a small gradient is scaled up too
schedule: {kind: polynomial, power: 2, warmup: 0}
evaluate: {every: 2000}
recognize: {classes: 93431, margin: arcface, scale: 64, clip_centers: false}
