"""L10: one server."""
