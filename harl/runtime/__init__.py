"""Loading and calling an exported network."""
