"""Quantized files, each measured in its runtime."""
