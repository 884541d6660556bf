"""Sources of images, decoding, transforms, and the stream of samples that training reads."""
