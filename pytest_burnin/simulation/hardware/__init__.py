"""Simulated GPUs, hosts, BMCs and switches, with their planted faults."""
