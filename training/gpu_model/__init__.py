"""A GPU's cost model, fitted to public timings of real cards."""
