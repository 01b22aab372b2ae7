"""Findings in the saved output of other tools."""
