# A ResNet-18 from scratch on CIFAR-10 or CIFAR-100. Add data.train=FOLDER.
# The images are doubled in size, because the network's stem was made for ImageNet.
model: {name: resnet18, pretrained: false}
data: {size: 64, resize: shortest, crop_fraction: 1.0}
augment: {crop: padded, padding: 8, flip: 0.5, erase: 0.25}
train: {epochs: 100, batch_size: 128, norm_batch: 128}
optimizer: {name: nesterov, lr: 0.1, weight_decay: 5e-4}
schedule: {warmup: 2 epochs}
