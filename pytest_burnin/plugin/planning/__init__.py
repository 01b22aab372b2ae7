"""What the head settles before any load starts."""
