# The A100 SXM module with 40 GB, which differs only in its memory.
extends: a100-sxm-80

device:
  models: [NVIDIA A100-SXM4-40GB, "10de:20b0"]

gates:
  census.gpu_memory: {min: 33, source: "90% of the datasheet's 40 GB, since ECC and the driver take some"}
  memory.bandwidth: {min: 930, provisional: true, source: "60% of the datasheet's 1,555 GB/s"}
