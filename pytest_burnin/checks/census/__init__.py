"""Parts and settings, against what was ordered."""
