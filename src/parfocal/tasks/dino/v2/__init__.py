"""What DINOv2 adds to DINO."""
