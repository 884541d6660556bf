"""From a recipe to all that a run needs."""
