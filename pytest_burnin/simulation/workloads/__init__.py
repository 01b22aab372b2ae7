"""Models of the shipped workloads. Each reports and returns what the real one would."""
