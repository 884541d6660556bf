"""Recipes: the typed schema, loading, inheritance, overrides and durations."""
