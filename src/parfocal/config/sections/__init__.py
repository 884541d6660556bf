"""The sections of a recipe that every task shares."""
