"""Making one network ready to run on this process."""
