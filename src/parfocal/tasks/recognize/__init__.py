"""Recognition: embeddings in which the images of one identity lie together, also for identities never seen."""
