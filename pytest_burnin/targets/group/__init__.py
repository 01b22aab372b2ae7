"""The `rack` and `cluster` fixtures: servers that are held and loaded together."""
