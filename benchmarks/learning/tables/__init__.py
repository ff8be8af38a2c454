"""The search on public tables of GPU kernels, of which each one has been timed."""
