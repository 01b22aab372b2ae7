"""BMCs, power feeds and switches, read from the head. Nothing here changes anything."""
