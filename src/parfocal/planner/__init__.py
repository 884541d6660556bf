"""Predicting the memory and traffic of a layout without any device, and proposing one that fits."""
