"""The networks that timm lacks."""
