"""Pipelines of PyTorch operations, fused forward and backward."""
