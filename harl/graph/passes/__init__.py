"""Rewrites of a graph that keep its values, and its division into kernels."""
