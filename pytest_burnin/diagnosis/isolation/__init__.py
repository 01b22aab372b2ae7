"""Finds guilty parts by testing pairs and subsets."""
