"""Samples, counters and kernel events, and the parts that they blame."""
