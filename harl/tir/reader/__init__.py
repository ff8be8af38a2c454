"""Reading TIR as a `Program`. Only `functions` and `loops` need TVM 0.27."""
