"""How NVIDIA's parts show on a host: their PCI ids, and the driver's files and programs."""

# Patterns for "vendor:device class", as `lspci -nn` numbers them.
VENDOR = "10de"
GPU = rf"{VENDOR}:\S+ 030[02]"  # VGA and 3D controllers
NVSWITCH = rf"{VENDOR}:\S+ 0680"
MELLANOX = "15b3:"
SWITCH_BRIDGE = "SW_MNG"  # in a ConnectX's VPD, which is how nvidia-bug-report.sh finds them

GPU_FOLDERS = "proc/driver/nvidia/gpus"
SMI, SMI_AS_XML = "nvidia-smi", ("-q", "-x")
