"""The engine as a search policy of `auto_scheduler`, which TVM had until 0.19."""
