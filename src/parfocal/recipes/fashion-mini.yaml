# The demo: a small CNN from scratch on the bundled subset of Fashion-MNIST.
model: {name: cnn_mini}
data:
  train: fashion/train-images-idx3-ubyte.gz
  val: fashion/val-images-idx3-ubyte.gz
  size: 28
  channels: 1
  resize: shortest
augment: {padding: 1, flip: 0.5}
train: {epochs: 8, batch_size: 64, norm_batch: 64}
optimizer: {lr: 5e-3}
schedule: {warmup: 10%}
