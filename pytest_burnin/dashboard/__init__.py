"""The read-only web page over a ledger."""
