"""MMPretrain's Python configs."""
