"""What can be learned of a network by looking at it, or at one pass through it."""
