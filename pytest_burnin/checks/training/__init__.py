"""Deterministic training, on each GPU and across the cluster."""
