"""A model as a graph of a few primitives: importers, passes, kernels and the compiled program."""
