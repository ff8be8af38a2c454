"""Plain PyTorch functions: beside their TE forms, in training, and the cost of a call."""
