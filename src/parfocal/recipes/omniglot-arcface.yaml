# ArcFace for two CPU cores, on Omniglot. Add data.train=FOLDER, which holds images_background and images_evaluation.
task: recognize
model:
  name: cnn_mini
  args: {widths: [16, 48, 96, 192], halvings: 3}
data: {size: 28, channels: 1, resize: shortest, cache: true}
augment:
  crop: center
  flip: 0
  affine: {degrees: 3, shear: 3, zoom: [0.94, 1.06], shift: 0.03, fill: 255}
train: {epochs: 5.5, batch_size: 128, norm_batch: 64}
optimizer: {lr: 5e-3}
evaluate: {every: 0, at_start: false}
log: {every: 100}
execution: {device: cpu, processes: 2}
recognize: {orientations: 8, embedding_size: 128, margin: {m2: 0.2}, scale: 12}
