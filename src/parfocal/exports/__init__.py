"""Verified files for other runtimes."""
