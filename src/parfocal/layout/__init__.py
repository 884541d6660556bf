"""From `execution` to a definite layout: devices, precision, blocks and stages."""
