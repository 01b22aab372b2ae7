# Any NVIDIA GPU: right answers, and speed against the other GPUs. No absolute speeds.
device: {kind: gpu}

lengths:
  smoke:
    compute_per_type: 4s
    speed_window: 1s
    memory_patterns: 2s
    memory_size: 4GiB
    retention_pause: 1s
    hang_after: 3m
    check_timeout: 10m
  quick:
    compute_per_type: 90s
    speed_window: 2s
    memory_patterns: 3m
    memory_size: 97%
    retention_pause: 30s
    hang_after: 3m
    check_timeout: 30m
  full:
    compute_per_type: 30m
    speed_window: 10s
    memory_patterns: 30m
    memory_size: 97%
    retention_pause: 5m
    hang_after: 3m
    check_timeout: 2h

gates:
  census.missing_gpus: {level: l10, unit: GPUs, max: 0}
  memory.errors: {level: l10, unit: words, max: 0}
  memory.bandwidth: {level: l10, unit: GB/s, below_peers: 10%}

  compute.repeat.*: {level: l10, unit: products, max: 0}
  compute.known_answer.*: {level: l10, unit: products, max: 0}
  compute.vote.*: {level: l10, unit: products, max: 0}
  # Loose, because cards with their own fans differ more than modules on one baseboard do.
  compute.tflops.*: {level: l10, unit: TFLOP/s, below_peers: 15%}
  compute.worst_tflops.*: {level: l10, unit: TFLOP/s, below_peers: 25%}

  compute.repeat.fp64: {}
  compute.repeat.fp32: {}
  compute.repeat.tf32: {}
  compute.repeat.fp16: {}
  compute.repeat.bf16: {}
  compute.repeat.fp8: {}
  compute.repeat.int8: {}
  compute.known_answer.fp64: {}
  compute.known_answer.fp32: {}
  compute.known_answer.tf32: {}
  compute.known_answer.fp16: {}
  compute.known_answer.bf16: {}
  compute.known_answer.fp8: {}
  compute.known_answer.int8: {}
  compute.vote.fp64: {}
  compute.vote.fp32: {}
  compute.vote.tf32: {}
  compute.vote.fp16: {}
  compute.vote.bf16: {}
  compute.vote.fp8: {}
  compute.vote.int8: {}
  compute.tflops.fp64: {}
  compute.tflops.fp32: {}
  compute.tflops.tf32: {}
  compute.tflops.fp16: {}
  compute.tflops.bf16: {}
  compute.tflops.fp8: {}
  compute.tflops.int8: {}
  compute.worst_tflops.fp64: {}
  compute.worst_tflops.fp32: {}
  compute.worst_tflops.tf32: {}
  compute.worst_tflops.fp16: {}
  compute.worst_tflops.bf16: {}
  compute.worst_tflops.fp8: {}
  compute.worst_tflops.int8: {}
