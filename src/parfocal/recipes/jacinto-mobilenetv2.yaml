# MobileNetV2 at the defaults of TI's Jacinto trainer. Add data.train=FOLDER.
seed: 1
model:
  name: mobilenetv2_100
  pretrained: false
  args: {drop_rate: 0.2}
data:
  size: 224
  mean: [0.485, 0.456, 0.406]
  std: [0.2289967082, 0.2240000358, 0.2250025032]  # 1 / (255 × image_scale)
  interpolation: bilinear
  resize: shortest
  crop_fraction: 0.875
augment: {crop: resized, crop_area: [0.2, 1.0], flip: 0.5}
train: {epochs: 150, batch_size: 512, norm_batch: 512}
optimizer: {name: sgd, lr: 0.1, weight_decay: 4e-5, no_decay: []}
schedule:
  - {kind: constant, end: 1 epoch, start: 0.001, hold: false}
  - {kind: linear, per: epoch, origin: 0, end: 5 epochs, start: 0, final: 1, hold: false}
  - {kind: cosine, per: epoch, origin: 0, begin: 6 epochs}
evaluate: {at_start: true}
checkpoint: {every: 1 epoch}
log: {every: 100}
export: {formats: [onnx], opset: 11}
execution: {precision: fp32}
classify: {label_smoothing: 0, fit_head: false}
