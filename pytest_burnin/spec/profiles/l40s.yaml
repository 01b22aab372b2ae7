# The L40S card. It has no NVLink, and fp64 only at a token rate.
extends: generic-gpu

device:
  models: [NVIDIA L40S, "10de:26b9"]
  types: [fp64, fp32, tf32, fp16, bf16, fp8, int8]
  nvlinks: 0

gates:
  census.gpu_memory: {min: 40, source: "90% of the datasheet's 48 GB, since ECC and the driver take some"}
  memory.bandwidth: {min: 510, provisional: true, source: "60% of the datasheet's 860 GB/s"}
  pcie.width: {min: 16, source: &link "Resellers' copies of the L40S datasheet"}
  pcie.generation: {min: 4, source: *link}
  pcie.host_to_gpu: {min: 21, provisional: true, source: &copies "Azure's floor for the A100, also Gen4 x16"}
  pcie.gpu_to_host: {min: 21, provisional: true, source: *copies}
  pcie.replays: {max: 16, source: "DCGM's health watch, at Gen4 x16"}

  compute.tflops.fp32: {min: 27, provisional: true, source: &steady "30% of the datasheet's dense rate, since it is held back by power"}
  compute.tflops.tf32: {min: 55, provisional: true, source: *steady}
  compute.tflops.fp16: {min: 110, provisional: true, source: *steady}
  compute.tflops.bf16: {min: 110, provisional: true, source: *steady}
  compute.tflops.fp8: {min: 220, provisional: true, source: *steady}
  compute.tflops.int8: {min: 220, provisional: true, source: *steady}

  compute.worst_tflops.fp32: {min: 23, provisional: true, source: &worst "25% of the datasheet's dense rate"}
  compute.worst_tflops.tf32: {min: 46, provisional: true, source: *worst}
  compute.worst_tflops.fp16: {min: 90, provisional: true, source: *worst}
  compute.worst_tflops.bf16: {min: 90, provisional: true, source: *worst}
  compute.worst_tflops.fp8: {min: 180, provisional: true, source: *worst}
  compute.worst_tflops.int8: {min: 180, provisional: true, source: *worst}
