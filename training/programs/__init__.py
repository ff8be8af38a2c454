"""Seeded random programs, over all that the generator can express."""
