"""ONNX models. An operator with no converter is expanded to the function that defines it."""
