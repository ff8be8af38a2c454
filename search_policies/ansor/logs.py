"""The records of a log that a search resumes from."""

import os
import platform
import warnings

import tvm

from harl.core.errors import HarlError
from harl.core.files import typed_path
from harl.store.ansor_log import Record, records_in, report_damaged


def read_log(log_file: str | os.PathLike[str]) -> list[Record]:
    """A log that doesn't exist yet is empty, so that one script can both start and resume."""
    path = typed_path(log_file)
    try:
        records, damaged = records_in(path)
    except FileNotFoundError:
        warnings.warn(f"There is no log {path} yet, so the search starts afresh.", stacklevel=2)
        return []
    except OSError as error:
        raise HarlError(f"Can't read the log {path}: {error.strerror}.") from None
    report_damaged(path, damaged)
    return records


def same_device(recorded: str, target: tvm.target.Target) -> bool:
    """Whether a record's target generates code for the same kind of device.

    The text is compared by option, since TVM's versions print other defaults, in another order.
    """
    theirs, ours = _options(recorded), _options(str(target))
    # Old versions don't print a GPU's architecture.
    keys = ["kind", "machine", "mcpu", "mattr", *({"arch"} & theirs.keys() & ours.keys())]
    return all(theirs.get(key) == ours.get(key) for key in keys)


def _options(target: str) -> dict[str, str]:
    kind, *words = target.split() or [""]
    options = {key.lstrip("-"): value for key, _, value in (word.partition("=") for word in words)}
    machine = options.get("mtriple", platform.machine()).partition("-")[0]
    return {**options, "kind": kind, "machine": machine}
