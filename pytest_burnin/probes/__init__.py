"""Read the hardware. Driver calls can block for ever, so probes run in a child process."""
