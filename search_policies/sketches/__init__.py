"""HARL's own sketch rules."""
