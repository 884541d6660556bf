"""Trained models at work: opening them, running them on images, and exporting them."""
