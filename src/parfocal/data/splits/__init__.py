"""Training, validation and test sets that do not leak."""
