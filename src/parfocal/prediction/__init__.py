"""Putting a trained model to work. Nothing here imports PyTorch, so an ONNX file answers without waiting for it."""
