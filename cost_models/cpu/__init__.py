"""The prior and the features of a CPU."""
