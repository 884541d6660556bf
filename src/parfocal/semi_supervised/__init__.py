"""`data.unlabelled`: a teacher labels those images, and the run's network, the student, learns from both sets."""
