"""`parfocal serve`: a loaded model behind HTTP."""
