"""The search, on arrays. It never builds, times or waits, and imports no TVM."""
