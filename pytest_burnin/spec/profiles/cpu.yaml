# A machine with no GPU: the processor is the device under test.
device: {kind: cpu}

lengths:
  smoke:
    compute_per_type: 3s
    speed_window: 1s
    memory_patterns: 2s
    memory_size: 256MiB
    retention_pause: 1s
    hang_after: 5m
    check_timeout: 10m
  quick:
    compute_per_type: 2m
    speed_window: 5s
    memory_patterns: 3m
    memory_size: 1GiB
    retention_pause: 30s
    hang_after: 5m
    check_timeout: 30m
  full:
    compute_per_type: 30m
    speed_window: 10s
    memory_patterns: 30m
    memory_size: 2GiB
    retention_pause: 5m
    hang_after: 5m
    check_timeout: 2h

gates:
  memory.errors: {level: l10, unit: words, max: 0}
  memory.bandwidth: {level: l10, unit: GB/s, min: 0.05, source: &loose Set so low that a busy laptop passes}

  compute.repeat.*: {level: l10, unit: products, max: 0}
  compute.known_answer.*: {level: l10, unit: products, max: 0}
  compute.vote.*: {level: l10, unit: products, max: 0}
  compute.tflops.*: {level: l10, unit: TFLOP/s, min: 0.00001, source: *loose}
  compute.worst_tflops.*: {level: l10, unit: TFLOP/s, min: 0.000002, source: *loose}

  compute.repeat.fp64: {}
  compute.repeat.fp32: {}
  compute.repeat.fp16: {}
  compute.repeat.bf16: {}
  compute.repeat.int8: {}
  compute.known_answer.fp64: {}
  compute.known_answer.fp32: {}
  compute.known_answer.fp16: {}
  compute.known_answer.bf16: {}
  compute.known_answer.int8: {}
  compute.vote.fp64: {}
  compute.vote.fp32: {}
  compute.vote.fp16: {}
  compute.vote.bf16: {}
  compute.vote.int8: {}
  compute.tflops.fp64: {}
  compute.tflops.fp32: {}
  compute.tflops.fp16: {}
  compute.tflops.bf16: {}
  compute.tflops.int8: {}
  compute.worst_tflops.fp64: {}
  compute.worst_tflops.fp32: {}
  compute.worst_tflops.fp16: {}
  compute.worst_tflops.bf16: {}
  compute.worst_tflops.int8: {}
