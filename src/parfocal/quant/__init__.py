"""Integer networks: which tensors are rounded, simulating that, calibrating it, and writing it as QDQ."""
