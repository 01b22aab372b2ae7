"""Pattern tests of GPU and host memory."""
