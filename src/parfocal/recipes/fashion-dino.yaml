# DINO for a CPU, on the bundled subset of Fashion-MNIST. The labels serve only for k-NN.
task: dino
model:
  name: vit_mini
  args: {patch_size: 7}
data:
  train: fashion/train-images-idx3-ubyte.gz
  val: fashion/val-images-idx3-ubyte.gz
  size: 28
  channels: 1
  crop_fraction: 1.0
  interpolation: bilinear
train: {steps: 2000, batch_size: 64}
optimizer: {lr: 1.5e-3}
weight_decay_schedule: {final: 2}
dino:
  views:
    global_area: [0.75, 1.0]
    local_crops: 2
    local_size: 21
    local_area: [0.4, 0.75]
    color_jitter: {brightness: 0.2, contrast: 0.2, probability: 0.5}
    grey: 0
    blur: [0, 0, 0]
    solarize: 0
  head: {outputs: 1024, hidden: 256, bottleneck: 64}
  drop_path: 0
  teacher_momentum: 0.98
