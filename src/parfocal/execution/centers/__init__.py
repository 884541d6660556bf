"""A task's class centres, split by class over the replicas of the last stage."""
