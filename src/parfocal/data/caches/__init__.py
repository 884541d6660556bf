"""Decoding each image only once."""
