"""The pytest hooks. Every pytest run imports this package, so it stays empty."""
