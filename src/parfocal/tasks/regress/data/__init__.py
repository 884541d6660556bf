"""Images with numbers for labels."""
