"""For each task: from a recipe to its data, its network and the task itself."""
