# ArcFace for a CPU, on Omniglot. Add data.train=FOLDER, which holds images_background and images_evaluation.
task: recognize
model:
  name: cnn_mini
  args: {widths: [24, 48, 96, 96, 192]}
data: {size: 32, channels: 1}
augment:
  crop: center
  flip: 0
  affine: {degrees: 12, shear: 10, zoom: [0.85, 1.15], shift: 0.06, fill: 255}
train: {epochs: 14, batch_size: 128, norm_batch: 128}
optimizer: {lr: 5e-3}
evaluate: {every: 25%}
recognize: {embedding_size: 128, margin: {m2: 0.3}, scale: 32}
