"""Words that every layer shares. Nothing here imports TVM."""
