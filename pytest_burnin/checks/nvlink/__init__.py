"""Traffic among GPUs, and a rack's NVLink domain."""
