"""Load the hardware. These modules import torch, and run only in a workload's own process."""
