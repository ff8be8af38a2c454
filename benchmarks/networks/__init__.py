"""Whole networks, beside PyTorch, ONNX Runtime and MetaSchedule."""
