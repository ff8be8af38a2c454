"""The fused problems of KernelBench's level 2, read from a clone of its repository."""
