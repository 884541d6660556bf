"""One training step, on any layout."""
