"""Several processes: launching them, their groups and their mesh."""
