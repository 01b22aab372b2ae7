"""The pytest that the user typed: it starts workers, and records and reports their results."""
