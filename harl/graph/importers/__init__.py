"""Reading PyTorch, ONNX and Relax models into graphs."""
