"""The `burnin` command."""
