"""Profiles: what healthy hardware looks like."""
