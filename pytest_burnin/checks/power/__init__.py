"""Power steps, and a rack's draw, PSUs and cooling under load."""
