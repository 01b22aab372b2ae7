"""What is specific to NVIDIA: NVML, nvidia-smi, Xids, DCGM, CUDA and NCCL."""
