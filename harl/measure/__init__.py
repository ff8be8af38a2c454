"""Building, timing and checking kernels, in processes that may crash."""
