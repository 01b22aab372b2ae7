"""Runs on the server: holds the locks, and starts probes, commands and workloads."""
