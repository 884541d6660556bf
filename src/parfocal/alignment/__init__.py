"""Checking that a layout computes what a plain PyTorch loop does."""
