"""Pure rules that turn facts into blame."""
