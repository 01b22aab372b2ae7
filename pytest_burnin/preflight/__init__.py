"""What is checked before any load: `burnin doctor`, profile detection and the time estimate."""
