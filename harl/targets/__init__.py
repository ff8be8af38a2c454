"""Targets as they are typed, and the devices that run them."""
