"""Relax modules. An operator with no converter keeps the kernel that TVM gives it."""
