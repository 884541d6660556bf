version: 1
task: recognize
custom_task: []
seed: 0
model:
  name: cnn_mini
  pretrained: false
  prefix: ''
  new_head: auto
  args:
    widths: [4, 6]
    halvings: 1
  init: []
  freeze: []
data:
  train: synthetic
  val: 0.25
  test: false
  group: auto
  root: null
  table:
    image_column: null
    label_column: []
    label_separator: auto
    sheet: null
  multi_label: false
  size: 8
  channels: 3
  channel_order: rgb
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
  interpolation: bilinear
  resize: shortest
  crop_fraction: 1.0
  scaled_decode: true
  cache: false
  shuffle: true
  balance: false
  max_unreadable: 0.05
  workers: 0
  synthetic:
    samples: 48
    classes: 4
augment:
  crop: center
  size: null
  interpolation: null
  crop_area: [0.7, 1.0]
  crop_ratio: [0.75, 1.3333333333333333]
  padding: 4
  flip: 0.0
  vertical_flip: 0.0
  affine:
    degrees: 0.0
    shear: 0.0
    zoom: [1.0, 1.0]
    shift: 0.0
    fill: 0
  color_jitter:
    brightness: 0.0
    contrast: 0.0
    saturation: 0.0
    hue: 0.0
    probability: 1.0
  lighting: 0.0
  policy: null
  custom: []
  erase:
    probability: 0.0
    area: [0.02, 0.3333333333333333]
    ratio: [0.3, 3.3333333333333335]
    fill: noise
  mixup: 0.0
  cutmix: 0.0
  mix_probability: 1.0
  cutmix_share: 0.5
  mix_partner: reversed
  repeats: 1
train:
  epochs: null
  steps: 8
  batch_size: 8
  norm_batch: 8
  epoch_size: null
  epoch_rounding: ceil
  stop_at: 4
  early_stopping:
    patience: null
    min_gain: 0.0
optimizer:
  name: sgd
  lr: 0.002
  weight_decay: 0.0001
  momentum: 0.9
  betas: [0.9, 0.999]
  alpha: 0.99
  eps: 1e-08
  trust: 0.001
  no_decay: auto
  rules: []
  layer_decay: 1.0
  clip:
    norm: null
    scope: global
    max_factor: 1.0
schedule:
  kind: cosine
  per: update
  final: 0.0
  final_value: null
  power: 1.0
  gamma: 0.1
  every: null
  milestones: []
  warmup: 5%
  warmup_start: 0.01
  windows: []
weight_decay_schedule:
  kind: constant
  per: update
  final: 0.0
  final_value: null
  power: 1.0
  gamma: 0.1
  every: null
  milestones: []
  warmup: 0
  warmup_start: 0.01
  windows: []
ema:
  decay: 0.0
  warmup: true
  buffers: average
evaluate:
  every: 4
  at_start: true
  samples: null
  top_k: [1, 5]
  metric: verification_accuracy
  folds: null
  fold: null
checkpoint:
  every: 10 min
  keep: 1
log:
  every: 1
  tensorboard: true
  mlflow: false
  wandb: false
  report: false
  git_diff: false
export:
  formats: []
  opset: null
execution:
  device: cpu
  processes: 1
  precision: auto
  half:
    weights: false
    master_weights: true
    gradients: false
    optimizer_state: false
    never: []
    always: []
  loss_scale:
    initial: 65536.0
    dynamic: true
    maximum: 16777216.0
    growth: 2.0
    growth_interval: 2000
    backoff: 0.5
    backoff_after: 1
  centers:
    precision: fp32
    host: false
  micro_batch: auto
  recompute: false
  shard: false
  pipeline: []
  pipeline_schedule: 1f1b
  compile: false
  fast_paths: true
recognize:
  embedding_size: 6
  embedding_layer: true
  fit_embedding: false
  fit_samples: 5000
  classes: null
  identity_depth: auto
  orientations: 1
  margin:
    m1: 1.0
    m2: 0.5
    m3: 0.0
  scale: 64.0
  sample_ratio: 1.0
  dense_update: false
  clip_centers: true
  verification:
    flip_test: false
    pairs: 6000
    most_held_out: 1000
    far: [0.01, 0.001]
    root: null
