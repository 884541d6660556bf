"""Images without labels, and their views."""
