"""Batches of tensors in one buffer, moved between processes, hosts and devices."""
