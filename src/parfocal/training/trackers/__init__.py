"""Where metrics are logged."""
