"""The shipped checks, one package for each level."""
