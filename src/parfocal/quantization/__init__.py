"""Integer networks: which tensors are rounded, simulating that, and writing it as QDQ."""
