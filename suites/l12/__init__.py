"""L12: the whole cluster."""
