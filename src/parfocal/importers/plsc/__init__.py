"""PLSC's YAML recipes."""
