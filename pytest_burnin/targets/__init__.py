"""What fixtures hand to checks."""
