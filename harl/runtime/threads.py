"""The thread count. A kernel must be tuned, timed and deployed with the same one."""

import os
import warnings

from harl.core.errors import HarlError
from harl.core.hardware import usable_cores

VARIABLE = "TVM_NUM_THREADS"


def typed_threads() -> int | None:
    typed = os.environ.get(VARIABLE, "").strip()
    if typed and not (typed.isascii() and typed.isdigit() and len(typed) < 9 and int(typed) > 0):
        raise HarlError(
            f"{VARIABLE} is {typed!r}. Set it to a whole number above 0, such as "
            f"{usable_cores()}, or unset it."
        )
    return int(typed) if typed else None


def claim_threads(target_cores: int | None) -> int:
    """The target's cores, as far as this machine has them; else the variable; else all usable ones.

    Left alone, TVM's runtime uses half of the CPUs, so the variable is set where it is unset.
    """
    typed = typed_threads()
    threads = min(target_cores, usable_cores()) if target_cores else typed or usable_cores()
    if not typed:
        os.environ[VARIABLE] = str(threads)
    return threads


def warn_of_threads(what: str, threads: int) -> None:
    import tvm

    if (running := int(tvm.runtime.num_threads())) != threads:
        warnings.warn(
            f"This {what} was tuned for {threads} thread(s), and TVM runs {running} here. "
            f"Set {VARIABLE}={threads} before the process runs its first kernel.",
            stacklevel=3,
        )
