"""The torch code of the training checks."""
