# The H100 SXM module. The floors catch a server whose GPUs are all slow; one slow GPU among
# healthy ones is caught much sooner by its peers.
extends: generic-gpu

device:
  models: [NVIDIA H100 80GB HBM3]
  types: [fp64, fp32, tf32, fp16, bf16, fp8, int8]

gates:
  compute.tflops.*: {below_peers: 7%}
  compute.tflops.fp64: {min: 41, source: &steady "About 80% of what this load sustained on one H200 (same processor, 700 W)"}
  compute.tflops.fp32: {min: 39, source: *steady}
  compute.tflops.tf32: {min: 275, source: *steady}
  compute.tflops.fp16: {min: 500, source: *steady}
  compute.tflops.bf16: {min: 520, source: *steady}
  compute.tflops.fp8: {min: 930, source: *steady}
  compute.tflops.int8: {min: 700, source: *steady}

  compute.worst_tflops.*: {below_peers: 15%}
  compute.worst_tflops.fp64: {min: 36, source: &worst "About 70% of what this load sustained on one H200 (same processor, 700 W)"}
  compute.worst_tflops.fp32: {min: 34, source: *worst}
  compute.worst_tflops.tf32: {min: 240, source: *worst}
  compute.worst_tflops.fp16: {min: 440, source: *worst}
  compute.worst_tflops.bf16: {min: 455, source: *worst}
  compute.worst_tflops.fp8: {min: 820, source: *worst}
  compute.worst_tflops.int8: {min: 620, source: *worst}

  memory.bandwidth: {min: 2500, below_peers: 7%, source: "75% of the datasheet's 3,350 GB/s; a healthy copy reaches about 90%"}
