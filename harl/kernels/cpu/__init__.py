"""The emitter for a CPU: from a plan to a loop nest of vector instructions."""
