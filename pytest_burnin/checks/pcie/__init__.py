"""Each GPU's PCIe link, and verified copies over it."""
