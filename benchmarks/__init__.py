"""Races between HARL, TVM's own tuners and the vendor libraries."""
