"""Twelve kinds of network against ONNX Runtime, OpenVINO and Inductor."""
