"""A plan as CUDA kernels. A group is one kernel, and each of its tiles is a block."""
