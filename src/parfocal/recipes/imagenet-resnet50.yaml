# The classic 90-epoch ResNet-50 on ImageNet. Add data.train=FOLDER.
model: {name: resnet50, pretrained: false}
data: {interpolation: bilinear, crop_fraction: 0.875}
augment: {crop_area: [0.08, 1.0], flip: 0.5}
train: {epochs: 90, batch_size: 256, norm_batch: 32}
optimizer: {name: sgd, lr: 0.1, weight_decay: 1e-4, no_decay: []}
schedule: {kind: step, warmup: 0, milestones: [30 epochs, 60 epochs]}
classify: {label_smoothing: 0}
