"""Collectives across servers, the soak, and the search for a guilty server."""
