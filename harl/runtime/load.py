"""`harl.load`. It imports TVM only for a file that needs it."""

import os

from harl.core import installed_tvm
from harl.core.errors import HarlError, brief
from harl.core.files import PathLike, typed_path
from harl.core.forks import between_forks
from harl.core.limits import require_count
from harl.runtime.library import Library
from harl.runtime.network import Network
from harl.runtime.standalone import StandaloneNetwork
from harl.runtime.threads import typed_threads


@between_forks
def load(path: PathLike, *, threads: int | None = None) -> Network:
    """What `export` has written. The file is a shared library: loading runs its code.

    Args:
        path: A network or an operator, in either form.
        threads: For each call. None is `TVM_NUM_THREADS` if that is set; else the count that it was
            tuned for, as far as this process has the cores.
    """
    require_count("The number of threads", threads, least=1)
    if not isinstance(path, str | os.PathLike) or not typed_path(path).is_file():
        raise HarlError(f"There is no file {path}. Name one that net.export(...) has written.")
    threads = threads or typed_threads()
    threads = threads and min(int(threads), os.cpu_count() or 1)
    name, file = os.fspath(path), None
    try:
        file = Library.at(typed_path(path), name)
        return _network_of(file, threads)
    except (RuntimeError, AttributeError, ValueError, OSError) as error:
        if isinstance(error, TimeoutError) and not error.errno:  # It is from the caller's alarm.
            raise
        if file is None and isinstance(error, OSError):
            raise HarlError(f"Can't read {name} into memory: {error.strerror}.") from None
        raise HarlError(
            f"{name} is not a network that HARL has exported for this kind of machine, or is "
            f"damaged ({brief(error)})."
        ) from None


@between_forks
def from_content(content: bytes) -> Network:
    return _network_of(Library.of(content, "The pickled network"), None)


def _network_of(file: Library, threads: int | None) -> Network:
    if (trailer := file.checked()) and trailer.operator:
        return _network_of(Library.of(trailer.operator, file.name), threads)
    if trailer and trailer.standalone:
        return StandaloneNetwork(file, trailer, threads)
    needer = f"{file.name} is a GPU's, a stripped or an earlier release's export, so harl.load"
    installed_tvm.require(installed_tvm.Host.META_SCHEDULE, needer)
    from harl.runtime.relax_network import LoadedNetwork

    return LoadedNetwork(file, trailer, threads)
