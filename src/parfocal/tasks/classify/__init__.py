"""Classification: one label per image, or any number."""
