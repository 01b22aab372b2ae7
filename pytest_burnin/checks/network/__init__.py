"""East-west links: state, cabling, bandwidth and error counters."""
