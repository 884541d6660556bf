# DINO for a CPU, on the bundled subset of Fashion-MNIST. The labels serve only for k-NN.
task: dino
model:
  name: vit_mini
  args: {patch_size: 7, embed_dim: 64, depth: 2, num_heads: 2}
data:
  train: fashion/train-images-idx3-ubyte.gz
  val: fashion/val-images-idx3-ubyte.gz
  size: 28
  channels: 1
  crop_fraction: 1.0
  interpolation: bilinear
train: {steps: 5000, batch_size: 64, norm_batch: 64}
optimizer: {lr: 1.2e-3}
weight_decay_schedule: {final: 1}
evaluate: {every: 20%}
log: {every: 50}
dino:
  views:
    global_area: [0.75, 1.0]
    local_crops: 0
    # Without strong changes of tone, the features sort garments by how bright they are.
    color_jitter: {brightness: 0.85, contrast: 0.85, probability: 1}
    grey: 0
    blur: [0, 0, 0]
    solarize: 0.3
  head: {outputs: 64, hidden: 256, bottleneck: 64, batch_norm: true, freeze: 0}
  drop_path: 0
  teacher_momentum: 0.995
