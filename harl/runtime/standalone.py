"""An exported file that runs with no TVM, as either form of a CPU's does."""

from harl.core.forks import between_forks
from harl.runtime.executor import CpuNetwork, Executor
from harl.runtime.library import Library, Trailer
from harl.runtime.pool import pool
from harl.runtime.signature import Signature


class StandaloneNetwork(CpuNetwork):
    def __init__(self, file: Library, trailer: Trailer, threads: int | None) -> None:
        signature = Signature.parse(trailer.standalone["signature"], file.name)
        pool(trailer.pool)
        executor = Executor(file, trailer.standalone, threads)
        super().__init__(lambda: executor, signature, threads)
        self._file, self._executor = file, executor

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self._file.content(), self._threads)


@between_forks
def _unpickled(content: bytes, threads: int | None) -> StandaloneNetwork:
    trailer = (file := Library.of(content, "The pickled network")).checked()
    assert trailer is not None
    return StandaloneNetwork(file, trailer, threads)
