"""TVM's tensor intrinsics, imported without the wait."""

import importlib
import inspect
import sys
import threading
from types import FrameType
from unittest import mock

_MODULE = "tvm.s_tir.tensor_intrin"
_LOCK = threading.Lock()


def import_intrinsics() -> None:
    """Import what the first `TuneContext` would, several times sooner.

    Each of TVMScript's hundreds of definitions calls `inspect.stack()`, which looks up the source
    of every frame. The parser only wants that source to see whether it is inside a class, and no
    intrinsic is.
    """
    with _LOCK:
        if _MODULE in sys.modules:
            return
        stock, importer = inspect.stack, threading.get_ident()

        def stack(context: int = 1) -> list[inspect.FrameInfo]:
            if threading.get_ident() != importer:
                return stock(context)[1:]
            frames = []
            frame: FrameType | None = sys._getframe(1)
            while frame is not None:
                code = frame.f_code
                frames.append(
                    inspect.FrameInfo(
                        frame, code.co_filename, frame.f_lineno, code.co_name, None, None
                    )
                )
                frame = frame.f_back
            return frames

        with mock.patch.object(inspect, "stack", stack):
            importlib.import_module(_MODULE)
