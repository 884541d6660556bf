"""Exact speed-ups of what a network computes. `execution.fast_paths=false` turns them off."""
