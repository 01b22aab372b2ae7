"""One ticket's archive, which a vendor can believe without running anything."""
