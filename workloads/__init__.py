"""Operators that can be tuned by name."""
