"""What to expect of a model on new data."""
