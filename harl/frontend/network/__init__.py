"""A network, from the forms that it may be given in to the subgraphs that are tuned."""
