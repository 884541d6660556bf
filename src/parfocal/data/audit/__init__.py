"""Unreadable images, duplicates and near-duplicates."""
