"""Learning from a teacher's scores at each step."""
