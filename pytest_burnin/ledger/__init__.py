"""A campaign's events, and the stages derived from them."""
