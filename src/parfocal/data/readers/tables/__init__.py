"""Lists and tables of images and their labels."""
