"""NVIDIA's DCGM diagnostic."""
