"""Our own sketches for CPUs. Each is a trace of stock primitives."""
