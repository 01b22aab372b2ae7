# An HGX or DGX board of eight H200s.
extends: h200

device: {count: 8, fabric: true}
network: {ports: 8, rate: 400Gb/s}  # NVIDIA's reference design

gates:
  pairs.bandwidth:
    min: 335
    below_peers: 15%
    source: {min: "Azure's node health checks", below_peers: The switches give every pair the same links}
  all_reduce.bandwidth: {min: 300, source: "Azure's SKU baselines reject an H100 server below it; healthy is 366 by ring and 473 by NVLS"}
  dcgm.diag: {max: 0, source: "Vendors ask for DCGM's diagnostic with a return"}
  "*.efficiency": {min: 90, source: Published rings over 2 to 12 servers reach 91% to 97% of their ports}
