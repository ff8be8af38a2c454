"""Symbolic sizes, the ranges in which they vary, and shapes made of them. No TVM."""
