"""Exact speed-ups of what a network computes. `execution/network/transforms.py` says where each applies."""
