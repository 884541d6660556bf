# Fine-tune a pretrained ViT-S/16, with layer-wise rates and strong augmentation. Add data.train=FOLDER.
model:
  name: vit_small_patch16_224
  args: {drop_path_rate: 0.1}
augment: {policy: randaugment, erase: 0.25, mixup: 0.2, cutmix: 1.0, mix_probability: 0.5}
train: {epochs: 20}
optimizer: {lr: 3e-4, layer_decay: 0.75, clip: 1.0}
ema: 0.999
