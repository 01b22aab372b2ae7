"""What is specific to NVIDIA: NVML, nvidia-smi, Xids, DCGM and NCCL's log."""
