# ArcFace for a CPU, on Omniglot. Add data.train=FOLDER, which holds images_background and images_evaluation.
task: recognize
model:
  name: cnn_mini
  args: {widths: [16, 32, 64, 128]}
data: {size: 28, channels: 1}
augment:
  crop: center
  flip: 0
  affine: {degrees: 3, shear: 3, zoom: [0.94, 1.06], shift: 0.03, fill: 255}
train: {epochs: 15, batch_size: 128, norm_batch: 128}
optimizer: {lr: 5e-3}
evaluate: {every: 0}
recognize: {margin: {m2: 0.2}, scale: 12}
