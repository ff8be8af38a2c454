"""`harl doctor`: what a run needs, checked one thing at a time."""

import contextlib
import importlib
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from harl import __version__
from harl.api import tuning
from harl.build.workers import ForkServer
from harl.core import installed_tvm, units
from harl.core.errors import HarlError, brief
from harl.core.hardware import usable_cores
from harl.core.installed_tvm import Host
from harl.core.limits import Limits
from harl.driver.request import Request
from harl.runtime.threads import VARIABLE, claim_threads
from harl.runtime.toolchain import own_compiler
from harl.targets.rpc import Rpc

WORKLOAD = "gemm:64x64x64"
BOARD_PATIENCE_S = 30.0


@dataclass(frozen=True)
class Finding:
    verdict: str
    """`ok`, `FAILED` or `skipped`."""
    subject: str
    text: str


def examine(target: str | None, rpc: Rpc | None) -> Iterator[Finding]:
    """A check is skipped if one that it rests on has failed."""
    machine = {"versions": _versions, "compiler": own_compiler, "threads": _threads}
    findings = [_check(subject, check) for subject, check in machine.items()]
    yield from findings
    chain: dict[str, Callable[[], str]] = {}
    if rpc is not None:
        chain = {"tracker": lambda: _tracker(rpc), "key": lambda: _keys(rpc)}
    if _is_cuda(target):
        chain |= {} if rpc else {"driver": _driver, "CUDA runtime": _cuda_runtime}
    chain["target"] = lambda: _target(target, rpc)
    chain["round trip"] = lambda: _round_trip(target, rpc)
    blocked = next((f"needs {f.subject}" for f in findings if f.verdict != "ok"), None)
    if installed_tvm.installed_host() is Host.ANSOR:
        blocked = "this TVM is for harl.HarlPolicy, which measures with Ansor's own runners"
    for subject, check in chain.items():
        finding = Finding("skipped", subject, blocked) if blocked else _check(subject, check)
        blocked = f"needs {subject}" if finding.verdict == "FAILED" else blocked
        yield finding


def _check(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding("ok", subject, check())
    except HarlError as error:
        return Finding("FAILED", subject, str(error))


def _versions() -> str:
    installed_tvm.require(installed_tvm.installed_host() or Host.META_SCHEDULE, "HARL")
    versions = [f"Python {platform.python_version()}", f"harl {__version__}"]
    for name in ("tvm", "torch", "xgboost", "numpy"):
        try:
            versions.append(f"{name} {importlib.import_module(name).__version__}")
        except Exception as error:
            raise HarlError(
                f"`import {name}` fails with {brief(error)}. Install it again, in the version that "
                "HARL's constraints.txt names."
            ) from None
    if _release("tvm") < (0, 12) and _release("xgboost") >= (1, 6):
        raise HarlError(
            f"{versions[2]} and {versions[4]} are a bad pair: Ansor's own cost model fails with "
            "XGBoost 1.6 or later, and HARL needs 2.1. Use a TVM from 0.12 to 0.19."
        )
    return ", ".join(versions)


def _release(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", importlib.import_module(name).__version__)[:2]))


def _threads() -> str:
    typed = os.environ.get(VARIABLE)
    threads, cores = claim_threads(None), usable_cores()
    source = f"from {VARIABLE}" if typed else f"for plain TVM, set {VARIABLE}={threads}"
    advice = f"; more than the cores makes timings noisy, so try {cores}" * (threads > cores)
    return f"{threads} on {units.count(cores, 'usable core')}; {source}{advice}"


def _is_cuda(target: str | None) -> bool:
    """A target that can't be read is left to its own check."""
    return bool(re.search("cuda|nvidia/", target or "", re.IGNORECASE))


def _driver() -> str:
    from harl.runtime.cuda import driver_version, version_text

    return f"for CUDA up to {version_text(driver_version())}"


def _cuda_runtime() -> str:
    from harl.runtime.cuda import load_runtime

    load_runtime()
    return "TVM has loaded it"


def _tracker(rpc: Rpc) -> str:
    from harl.measure.rpc.tracker import boards_by_key

    return f"{rpc} has {units.count(sum(boards_by_key(rpc).values()), 'board')}"


def _keys(rpc: Rpc) -> str:
    from harl.measure.rpc.tracker import require_keys

    return ", ".join(f"{key}: {units.count(n, 'board')}" for key, n in require_keys(rpc).items())


def _target(typed: str | None, rpc: Rpc | None) -> str:
    from harl.measure.devices import device_for
    from harl.targets.cpu import expanded

    with contextlib.closing(ForkServer()) as server:
        deadline = time.monotonic() + BOARD_PATIENCE_S
        device = device_for(expanded(typed), rpc, server, lambda _: None, deadline)
    return units.device(device.config) + (f", linked by {device.linker}" if device.linker else "")


def _round_trip(target: str | None, rpc: Rpc | None) -> str:
    with tempfile.TemporaryDirectory() as folder:
        request = Request(
            workload=WORKLOAD,
            target=target,
            limits=Limits(BOARD_PATIENCE_S, max_trials=2),
            work_dir=folder,
            seed=0,
            rpc=rpc,
            verbose=False,
        )
        result = tuning.run_operator(request)
    device = next(trial.device for trial in result.trials if trial.latency_s)
    assert result.latency_s is not None
    return f"{WORKLOAD} was built, checked and timed on {device}: {units.latency(result.latency_s)}"
