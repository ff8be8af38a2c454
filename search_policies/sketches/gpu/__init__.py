"""Kernels that HARL writes for NVIDIA's GPUs."""
