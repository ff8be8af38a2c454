"""The public suites of operators: ONNX's node cases and PyTorch's OpInfo samples."""
