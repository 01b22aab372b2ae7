"""The `gate` and `fleet` fixtures."""
