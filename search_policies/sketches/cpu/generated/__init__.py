"""Kernels of a sum of products that HARL writes itself, as plain TIR, from a vector of knobs."""
