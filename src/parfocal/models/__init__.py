"""Building networks by name, and what is known of them."""
