"""Small recipes in the four foreign dialects."""

import json
from pathlib import Path

import parfocal
from parfocal.config.durations import Clock
from parfocal.config.loader import load_recipe
from parfocal.optim.schedules import TimedSchedule

MMPRETRAIN_BASE = """
model = dict(
    type='ImageClassifier',
    backbone=dict(
        type='VisionTransformer', img_size=16, patch_size=4, drop_rate=0.1,
        arch=dict(embed_dims=24, num_layers=4, num_heads=2, feedforward_channels=48)),
    head=dict(type='VisionTransformerClsHead', num_classes=3, in_channels=24,
              loss=dict(type='LabelSmoothLoss', label_smooth_val=0.1, mode='classy_vision')))
data_preprocessor = dict(mean=[51, 102, 153], std=[51, 51, 51], to_rgb=True)
load, pack = dict(type='LoadImageFromFile'), dict(type='PackInputs')
train_dataloader = dict(batch_size=4, num_workers=2, dataset=dict(
    type='ImageNet', data_root='photos', split='train',
    pipeline=[load, dict(type='RandomResizedCrop', scale=16, backend='pillow'), dict(type='RandomFlip'), pack]))
val_dataloader = dict(batch_size=4, dataset=dict(
    type='ImageNet', data_root='photos', split='val',
    pipeline=[load, dict(type='ResizeEdge', scale=20, backend='pillow'), dict(type='CenterCrop', crop_size=16), pack]))
val_evaluator = dict(type='Accuracy', topk=(1, 2))
"""
MMPRETRAIN_TRAINING = """
optim_wrapper = dict(optimizer=dict(type='AdamW', lr=0.01, weight_decay=0.1))
train_cfg = dict(by_epoch=True, max_epochs=20)
"""
MMPRETRAIN_ON_IPU = """
_base_ = 'base.py'
norm = dict(type='Normalize', mean=[127.5] * 3, std=[127.5] * 3, to_rgb=True)
data = dict(
    samples_per_gpu=2, drop_last=True,
    train=dict(pipeline=[dict(type='RandomResizedCrop', size=16, backend='pillow'), norm, dict(type='ToHalf')]),
    val=dict(pipeline=[dict(type='Resize', scale=(16, -1), keep_ratio=True, backend='pillow'),
                       dict(type='CenterCrop', crop_size=16), norm]))
optimizer = dict(type='SGD', lr=0.08, momentum=0.9, weight_decay=1e-5, paramwise_cfg=dict(
    custom_keys={name: dict(decay_mult=0.0) for name in ('.cls_token', '.pos_embed')}))
param_scheduler = [dict(type='LinearLR', start_factor=0.02, by_epoch=False, end=800),
                   dict(type='CosineAnnealingLR', T_max=4200, by_epoch=False, begin=800, end=5000)]
runner = dict(
    type='IterBasedRunner', max_iters=5000,
    options_cfg=dict(randomSeed=42, partialsType='half', train_cfg=dict(Training=dict(gradientAccumulation=4))),
    ipu_model_cfg=dict(
        train_split_edges=[dict(layer_to_call='backbone.patch_embed', ipu_id=0),
                           dict(layer_to_call='backbone.layers.3', ipu_id=1)],
        train_ckpt_nodes=[f'backbone.layers.{n}' for n in range(4)]))
default_hooks = dict(checkpoint=dict(type='CheckpointHook', interval=1000))
fp16 = dict(loss_scale=256.0, velocity_accum_type='half', accum_type='half')
"""
PLSC = """
Global: {epochs: 3, accum_steps: 2, seed: 5, output_dir: ./output/, use_visualdl: False, device: cpu}
Model: {name: cnn_mini, widths: [8, 8, 8], class_num: 3}
Loss:
  Train:
    - CELoss: {weight: 1.0, epsilon: 0.1}
LRScheduler: {name: Poly, learning_rate: 1e-2, decay_unit: step}
Optimizer:
  name: AdamW
  betas: (0.8, 0.99)
  epsilon: 1e-6
  weight_decay: 0.3
  no_weight_decay_name: [bias]
  grad_clip: {name: ClipGradByGlobalNorm, clip_norm: 2.0, always_clip: True}
DataLoader:
  Train:
    dataset:
      name: ImageFolder
      root: photos/train
      transform:
        - RandomResizedCrop: {size: 16}
        - NormalizeImage: {scale: 1.0/255.0, mean: [0.5, 0.5, 0.5], std: [0.25, 0.25, 0.25], order: ''}
        - ToCHWImage:
    sampler: {name: DistributedBatchSampler, batch_size: 4}
"""
GRAPHCORE = """
tiny_pod16: &tiny
  arch: vit_mini
  batch_size: 2
  ga: 3
  replica: 2
  pipeline: [1, 2, 0]
  precision: masterweight
  eps: 1e-5
  min_lr: 1e-05
  lr: 0.002
  epochs: 10
  warmup_epochs: 2
  out_dim: 32
  local_crops_number: 1
  rebatched_worker_size: 8
plain:
  <<: *tiny
  precision: float32
  pipeline: [3]
"""


def written(name, text):
    Path(name).write_text(text if isinstance(text, str) else json.dumps(text))
    return name


def mmpretrain(changes="", name="config.py"):
    written("base.py", MMPRETRAIN_BASE)
    written("trained.py", f"_base_ = 'base.py'{MMPRETRAIN_TRAINING}")
    return written(name, changes if "_base_ =" in changes else f"_base_ = 'trained.py'\n{changes}")


def native(file, overrides=()):
    """The recipe as it loads from the converted file."""
    return load_recipe(parfocal.convert(file, overrides, output="native.yaml").path)


def notes(file, overrides=()):
    return {note.key: note.status for note in parfocal.convert(file, overrides).notes}


def rates(recipe, epoch):
    """The rate of every step, with `epoch` of them in an epoch."""
    total = recipe.train.steps or round(recipe.train.epochs * epoch)
    schedule = TimedSchedule(recipe.schedule, Clock(epoch, total))
    return [schedule(recipe.optimizer.lr, step) for step in range(total)]
