"""Put this folder on a subprocess's path to hide torch, which would triple `import tvm`'s time."""

raise ImportError("torch is hidden from this process.")
