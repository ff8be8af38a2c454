"""The HARL algorithm: one engine, and a host for each of TVM's tuners."""
