"""From stored bytes to pixels."""
