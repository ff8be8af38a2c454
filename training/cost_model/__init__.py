"""The shipped cost model: its timings, and its training."""
