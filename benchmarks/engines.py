"""The engines that networks are raced against, each at its best, and timing them in turn."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

Feed = Sequence[Any]
"""The inputs, in the file's order."""
Engine = Callable[[Feed], list[Any]]


def onnx_runtime(path: Path | str, threads: int) -> Engine:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda feed: session.run(None, dict(zip(names, feed, strict=True)))


def engines_for(path: Path | str, threads: int) -> dict[str, Engine]:
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_NUM_THREADS": threads,
    }
    request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
    return {
        "ONNX Runtime": onnx_runtime(path, threads),
        "OpenVINO": lambda feed: list(request.infer(list(feed), share_inputs=True).values()),
    }
