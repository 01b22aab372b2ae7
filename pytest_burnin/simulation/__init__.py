"""A simulated server, which stands in for the probes and workloads under the real agent."""
