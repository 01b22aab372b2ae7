# An HGX or DGX board of eight A100s with 40 GB.
extends: a100-sxm-40

device: {count: 8, fabric: true}
network: {ports: 8, rate: 200Gb/s}  # NVIDIA's reference design

gates:
  pairs.bandwidth:
    min: 235
    below_peers: 15%
    source: {min: "Azure's node health checks", below_peers: The switches give every pair the same links}
  all_reduce.bandwidth: {min: 200, provisional: true, source: "Under Azure's floor of 228, which was set with nccl-tests"}
  dcgm.diag: {max: 0, source: "Vendors ask for DCGM's diagnostic with a return"}
  "*.efficiency": {min: 90, source: Published rings over 2 to 12 servers reach 91% to 97% of their ports}
