"""Opening a trained model, and running it on images."""
