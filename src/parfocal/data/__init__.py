"""Data sets, and the stream of batches that training reads."""
