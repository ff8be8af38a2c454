"""TVM's C++ backtraces, made cheap for a process that shows none."""

import contextlib
import ctypes
import importlib.util
import sys
from pathlib import Path


def read_symbols_early() -> bool:
    """Take a first backtrace before torch is loaded. False if it is too late, or impossible.

    The first one reads the symbols of every library that is loaded by then, and `import tvm` takes
    one. With torch's, that is a sixth of the start-up. Libraries that are loaded after this call
    have no names in a backtrace, so it is not for a process of the user's.
    """
    spec = None if "tvm_ffi" in sys.modules else importlib.util.find_spec("tvm_ffi")
    if spec is not None and spec.origin is not None:
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(str(Path(spec.origin).parent / "lib" / "libtvm_ffi.so"))
            library.TVMFFIBacktrace(None, 0, None, 0)
            return True
    return False
