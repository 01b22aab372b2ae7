"""L11: one rack."""
