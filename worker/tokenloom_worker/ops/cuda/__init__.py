"""NVIDIA GPUs: Triton kernels, cuBLAS, CUDA graphs and pinned transfers."""
