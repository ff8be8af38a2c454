"""Benchmarks of CUDA targets."""
