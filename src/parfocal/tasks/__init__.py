"""Tasks: the mathematics of each kind of training, with its losses and metrics."""
