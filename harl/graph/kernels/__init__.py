"""The primitives as TVM programs."""
