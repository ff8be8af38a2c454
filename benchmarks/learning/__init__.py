"""Measures what each part of the search is worth."""
