"""A classifier's sections of the report."""
