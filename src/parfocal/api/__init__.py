"""One typed function for each command. `parfocal` itself hands them out."""
