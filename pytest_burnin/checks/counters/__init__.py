"""Error counters and kernel events over a whole run."""
