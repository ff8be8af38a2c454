"""PyTorch's programs, decomposed to core ATen but for the operators that have a converter."""
