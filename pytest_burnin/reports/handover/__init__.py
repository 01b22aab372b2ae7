"""The acceptance report that the customer receives."""
