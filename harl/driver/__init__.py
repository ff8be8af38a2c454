"""The driver of a run: from a request, through the rounds, to a checked result."""
