# Jacinto's quantizer at its defaults, in a short and gentle fine-tune. Add data.train=FOLDER and model.pretrained=RUN.
extends: jacinto-mobilenetv2
model: {pretrained: true}
train: {epochs: 25, epoch_size: 0.1, batch_size: 64, norm_batch: 64}
optimizer: {lr: 1e-5}
quantization:
  profile: power-of-two
  granularity: tensor
  ranges: histogram
  bias_limit: saturate
  calibration: {bias_rate: 0.05}
  training: {freeze_norms: jacinto, freeze_ranges: jacinto}
