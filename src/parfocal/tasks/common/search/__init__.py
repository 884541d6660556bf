"""`model.name=auto`: choosing a backbone, a size, and whether to fine-tune, on the training images."""
