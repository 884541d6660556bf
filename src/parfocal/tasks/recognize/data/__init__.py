"""Identities, and pairs of images to verify."""
