"""A simulated delivery with planted faults, taken through the real pipeline."""
