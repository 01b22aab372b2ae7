"""Limits, votes and statistics over measured values."""
