"""What a server does to a loaded network. Usage: python guest.py FILE"""

import contextlib
import copy
import gc
import multiprocessing
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import harl

X = np.linspace(-1, 1, 64 * 96, dtype="f").reshape(64, 96)


def threads():
    return {int(each.name) for each in Path("/proc/self/task").iterdir()}


def status(thread):
    """Its name and its state. It may have ended."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/self/task/{thread}/stat").read_text().split()[1:3]
    return "", ""


def workers():
    return {each for each in threads() if status(each)[0] == "(harl-worker)"}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def called(net, scale=1):
    return net(X * scale)


def main(path):
    mask, variables = os.sched_getaffinity(0), dict(os.environ)
    net = harl.load(path, threads=2)
    expected = called(net)
    np.save("output.npy", expected)
    assert not {"torch", "psutil", "ml_dtypes", "tvm_ffi", "msgspec"} & sys.modules.keys()
    assert len(workers()) == min(len(mask), 2) - 1
    assert all(os.sched_getaffinity(each) == mask for each in threads() - workers())
    assert all(os.sched_getaffinity(each) <= mask for each in workers())
    assert os.environ.get("TVM_NUM_THREADS") == variables.get("TVM_NUM_THREADS")

    if not (child := os.fork()):
        os._exit(int((called(net) != expected).any()))
    assert os.waitpid(child, 0)[1] == 0

    before = threads()
    for _ in range(200):
        (each := threading.Thread(target=called, args=[net])).start()
        each.join()
    with ThreadPoolExecutor(4) as many:
        together = list(many.map(called, [net] * 100, [n % 5 for n in range(100)]))
    assert all((each == called(net, n % 5)).all() for n, each in enumerate(together))
    deadline = time.monotonic() + 20
    while any(status(t)[1] == "R" for t in workers()) or threads() - before - workers():
        assert time.monotonic() < deadline, "a thread is left, or goes on spinning"
        time.sleep(0.01)
    assert len(workers()) < max(len(mask), 2)

    assert (called(pickle.loads(pickle.dumps(net))) == expected).all()
    assert (called(copy.deepcopy(net)) == expected).all()
    with multiprocessing.get_context("spawn").Pool(1) as other:
        assert (other.apply(called, [net]) == expected).all()

    sizes = []
    for _ in range(2):
        for _ in range(30):
            called(harl.load(path))
        gc.collect()
        sizes.append((resident_bytes(), len(os.listdir("/proc/self/fd"))))  # noqa: PTH208
    assert sizes[1][0] - sizes[0][0] < 1.5e6, sizes
    assert sizes[1][1] == sizes[0][1]

    os.sched_setaffinity(0, {last := max(mask)})
    time.sleep(0.25)
    assert (called(net) == expected).all()
    assert all(os.sched_getaffinity(each) == {last} for each in [0, *workers()])
    assert Path(path).name in Path("/proc/self/maps").read_text()
    del net
    gc.collect()
    assert Path(path).name not in Path("/proc/self/maps").read_text()


if __name__ == "__main__":
    main(sys.argv[1])
