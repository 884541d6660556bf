"""Exact speed-ups of what a network computes. `execution/transforms.py` says where each applies."""
