"""The environment variables of CUDA, cuBLAS and NCCL."""

from __future__ import annotations

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
# cuBLAS repeats bit for bit only with this set, and picks its kernels by the value.
REPEATABLE_CUBLAS = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}

NCCL_LOG_FILE = "NCCL_DEBUG_FILE"
NCCL_LOG = {"NCCL_DEBUG": "INFO"}  # so that the log names the transport
SHORT_NCCL_LOG = NCCL_LOG | {"NCCL_DEBUG_SUBSYS": "INIT,NET"}
NCCL_WITHIN_A_SERVER = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
}
# So that nothing hides a weak NIC: trees, NVLS and the switches' own sums send less than a ring.
RING_OVER_THE_NETWORK = {
    "NCCL_ALGO": "Ring",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_COLLNET_ENABLE": "0",
}

# Each changes the arithmetic or its speed.
UNSAFE_FOR_A_LOAD = (
    "CUBLASLT_WORKSPACE_SIZE",
    "CUBLAS_EMULATE_DOUBLE_PRECISION",
    "CUBLAS_EMULATE_SINGLE_PRECISION",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
    "DISABLE_ADDMM_CUDA_LT",
    "NCCL_ALGO",
    "NCCL_MAX_NCHANNELS",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_PROTO",
    "NCCL_SHM_DISABLE",
    "NVIDIA_TF32_OVERRIDE",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_BLAS_PREFER_CUBLASLT",
    "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
)
