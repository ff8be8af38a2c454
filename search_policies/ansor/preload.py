"""The file of a `PreloadMeasuredStates`, which Python can't read off the callback."""

import contextlib
import functools
import os
import re
import sys
import tempfile

import tvm
from tvm import auto_scheduler
from tvm.auto_scheduler import PreloadMeasuredStates, _ffi_api

from harl.core.errors import HarlError

_FILE = "_harl_file"


def note_file_names() -> None:
    """From now on, each new callback keeps its file's name. It is otherwise unchanged."""
    stock = PreloadMeasuredStates.__init__

    @functools.wraps(stock)
    def noting(self: auto_scheduler.PreloadMeasuredStates, filename: str) -> None:
        stock(self, filename)
        setattr(self, _FILE, filename)

    PreloadMeasuredStates.__init__ = noting


def file_of(callback: PreloadMeasuredStates, task: auto_scheduler.SearchTask) -> str:
    name = vars(callback).get(_FILE) or _announced_file(callback, task)
    if name is None:
        raise HarlError(
            "HarlPolicy can't learn which log this PreloadMeasuredStates reads. Pass the file as "
            "HarlPolicy(task, load_log_file=...) instead of the callback."
        )
    return str(name)


def _announced_file(callback: PreloadMeasuredStates, task: auto_scheduler.SearchTask) -> str | None:
    """An older callback is run on a throw-away policy: it prints its file, if TVM can read that."""
    policy = auto_scheduler.EmptyPolicy(task)
    policy.set_verbose(1)
    sys.stdout.flush()
    with tempfile.TemporaryFile() as printed:
        screen = os.dup(1)
        try:
            os.dup2(printed.fileno(), 1)
            with contextlib.suppress(tvm.TVMError):
                _ffi_api.SearchPolicyRunCallbacks(policy, [callback])
        finally:
            os.dup2(screen, 1)
            os.close(screen)
        printed.seek(0)
        text = os.fsdecode(printed.read())
    found = re.search(f"records (?:from|found in) (.+) for {re.escape(task.workload_key)}", text)
    return found and found[1]
