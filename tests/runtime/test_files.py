"""What may happen to an exported file, and to the disk that it is written to."""

import contextlib
import os
import pickle
import platform
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import harl
from harl.build.executables import executor_of
from harl.runtime import pool
from tests import helpers
from tests.helpers import ENVIRONMENT, FIXTURES, WITHOUT_TORCH

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 code")
X, Y = np.arange(4, dtype="f"), [1, 3, 5, 7]
"""An input of the fixtures, and their output."""
LOADER = """
import sys, harl
net = harl.load(sys.argv[1])
print(net._file.identity, flush=True)
input()
"""


@on_x86
@pytest.mark.parametrize("fixture", ["standalone_v1.so", "network_v1.so"])
def test_a_file_that_is_overwritten_in_place_leaves_its_network_whole(fixture):
    net = harl.load(file := Path(shutil.copy(FIXTURES / fixture, "net.so")))
    content = file.read_bytes()
    for other in (b"", content[:-1], content[:5000] + bytes(len(content) - 5000)):
        file.write_bytes(other)
        assert net(X).tolist() == pickle.loads(pickle.dumps(net))(X).tolist() == Y
    with pytest.raises(harl.HarlError, match="damaged"):
        harl.load(file)  # Not from the snapshot that is on offer, though that has the same size.


@on_x86
def test_processes_that_load_one_file_share_its_pages_also_after_the_first_has_gone():
    file = shutil.copy(FIXTURES / "standalone_v1.so", "net.so")
    first, pipe = harl.load(file), subprocess.PIPE
    identity, command = first._file.identity, [sys.executable, "-c", LOADER, file]
    with subprocess.Popen(command, env=ENVIRONMENT, stdin=pipe, stdout=pipe, text=True) as other:
        assert int(other.stdout.readline()) == identity
        del first
        assert harl.load(file)._file.identity == identity
        other.communicate("\n")
    assert harl.load(file)._file.identity != identity


@on_x86
def test_a_stripped_file_runs_or_is_refused_with_the_cause():
    for fixture in ("standalone_v1.so", "network_v1.so"):
        subprocess.run(["strip", "-o", fixture, FIXTURES / fixture], check=True)
    assert harl.load("network_v1.so")(X).tolist() == Y
    with pytest.raises(harl.HarlError, match="has been stripped"):
        harl.load("standalone_v1.so")


@on_x86
def test_a_network_on_tvms_pool_runs_after_a_fork():
    script = f"""
import os, signal, sys, numpy as np, harl
from harl.runtime import toolchain
toolchain.COMPILERS.clear()
net = harl.load({str(FIXTURES / "bf4e84c" / "network.so")!r})
x = np.ones(net._signature.inputs[0].shape, "f")
wanted = net(x)
if not (child := os.fork()):
    signal.alarm(100)
    os._exit(int((net(x) != wanted).any()))
sys.exit(os.waitpid(child, 0)[1] != 0)
"""
    done = subprocess.run([sys.executable, "-c", script], env=WITHOUT_TORCH, capture_output=True)
    assert b"runs on TVM's" in done.stderr
    assert done.returncode == 0


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def small_disk():
    """A folder on a file system of 2 MB. None where mounting is not allowed."""
    (folder := Path("small").absolute()).mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        yield None
        return
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def room_left(disk, size):
    status = os.statvfs(disk)
    (filler := disk / "filler").write_bytes(bytes(status.f_bavail * status.f_frsize - size))
    yield
    filler.unlink()


def test_an_export_that_finds_no_room_is_refused_and_keeps_the_old_file(
    tune, small_disk, monkeypatch
):
    net = tune(model := nn.Linear(256, 256).eval(), x := torch.ones(2, 256))
    operator, folder = helpers.tune(max_trials=0), small_disk or Path()
    file, header = folder / "net.so", folder / "net.h"
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Python would keep a cut .pyc file.

    def assert_refused(lack, *results):
        for result in results:
            for standalone in (False, True):
                file.write_text("old"), header.write_text("old")
                before = sorted(folder.iterdir())
                with lack(), pytest.raises(harl.HarlError, match=r"No space|too large|size limit"):
                    result.export(file, standalone=standalone)
                assert file.read_text() == header.read_text() == "old"
                assert sorted(folder.iterdir()) == before

    assert_refused(lambda: files_limited_to(1000), net, operator)
    assert_refused(lambda: files_limited_to(200_000), net)  # Only the kernels fit.
    with files_limited_to(1000), pytest.raises(harl.HarlError, match="too large"):
        executor_of(net._compiled.level)
    with files_limited_to(10**7):
        net.export(file)
    torch.testing.assert_close(harl.load(file)(x), model(x))
    if small_disk is None:
        return
    assert_refused(lambda: room_left(folder, 4096), net)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert_refused(lambda: room_left(folder, 400_000), net)  # The linker runs out.
    assert_refused(lambda: room_left(folder, 0), net, operator)
    with room_left(folder, 0), pytest.raises(harl.HarlError, match="TMPDIR"):
        pickle.dumps(net)
    with room_left(folder, 0), pytest.raises(harl.HarlError, match="TMPDIR"):
        pool.built.__wrapped__(None)
