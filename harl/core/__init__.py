"""Words that every layer shares. Nothing here imports TVM."""

__version__ = "0.1.0"
