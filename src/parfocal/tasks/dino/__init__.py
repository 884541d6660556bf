"""DINO: a student learns to match its own moving average across views of unlabelled images."""
