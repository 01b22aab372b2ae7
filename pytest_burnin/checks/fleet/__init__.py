"""Comparisons among servers and racks, which run on the head."""
