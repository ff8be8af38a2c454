"""From a module to a library, in worker processes."""
