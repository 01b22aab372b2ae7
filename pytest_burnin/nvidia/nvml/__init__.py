"""GPUs as the driver sees them. What cannot be read is None, never zero."""
