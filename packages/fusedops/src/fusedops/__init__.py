"""Fused kernels as torch ops: numba on CPU, Triton on GPU."""
