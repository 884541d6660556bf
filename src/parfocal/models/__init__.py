"""Building networks by name, loading their weights, and the networks that timm lacks."""
