"""The generator's sketches: promising structures of a program, each with its knobs."""
