"""`HarlRunner`: HARL's timing behind MetaSchedule's runner interface."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.runner.local_runner import LocalRunnerFuture
from tvm.support import tar

from harl.build.compiler import link
from harl.build.workers import Workers
from harl.core.errors import brief
from harl.measure import timing
from harl.measure.check import Argument, Precision, Role
from harl.measure.device_runner import Bench, Lead, Measured
from harl.measure.timing_worker import Setup
from harl.runtime.threads import claim_threads

FINALISTS = 4
PLAY_OFF_S = 0.3


@derived_object
class HarlRunner(ms.runner.PyRunner):
    """A `runner=` for this machine, which spends its time on the kernels that might win.

    A slow kernel is dropped after one run, a contender is timed in turn with the best so far, and
    a batch that brings a new best ends with a play-off. A crash or a hang fails one trial, with its
    reason. A runner never sees the unscheduled program, so no output is checked: `harl.tune` does
    that. It sets `TVM_NUM_THREADS` to the usable cores, unless that is set.
    """

    def __init__(self) -> None:
        self._threads = claim_threads(None)
        self._workers = Workers()
        self._benches: dict[tuple[Any, ...], Bench] = {}

    def run(self, runner_inputs: list[Any]) -> list[Any]:
        groups: dict[tuple[Any, ...], list[int]] = {}
        for index, each in enumerate(runner_inputs):
            tensors = [(tuple(map(int, info.shape)), str(info.dtype)) for info in each.args_info]
            groups.setdefault((str(each.device_type), *tensors), []).append(index)
        results: dict[int, Measured] = {}
        for signature, indices in groups.items():
            artifacts = [Path(runner_inputs[i].artifact_path) for i in indices]
            results.update(zip(indices, self._measure(signature, artifacts), strict=True))
        return [
            LocalRunnerFuture(None if result.error else [result.latency_s], result.error)
            for _, result in sorted(results.items())
        ]

    def _measure(self, signature: tuple[Any, ...], artifacts: list[Path]) -> list[Measured]:
        bench = self._bench(signature)
        holder, holder_s = bench.lead.holder
        results = {}
        for artifact in artifacts:
            kernel = self._workers.new_path(".so")
            try:
                _adopt(artifact, kernel)
            except (OSError, RuntimeError) as error:
                results[kernel] = Measured(None, error=f"load: {brief(error)}")
            else:
                results[kernel] = bench.measure(kernel)
        if bench.lead.holder[0] != holder:
            _settle(bench, results, holder, holder_s)
        for loser in {holder, *results} - {bench.lead.holder[0]}:
            if loser is not None:
                loser.unlink(missing_ok=True)
        return list(results.values())

    def _bench(self, signature: tuple[Any, ...]) -> Bench:
        """Kernels with the same arguments share a bench, and only one bench holds its data."""
        if signature not in self._benches:
            device, *tensors = signature
            arguments = [Argument("", shape, dtype, Role.UNKNOWN) for shape, dtype in tensors]
            device = "cpu" if device in ("llvm", "c") else device
            no_answers = self._workers.new_path(".npz")
            setup = Setup(arguments, Precision(), no_answers, self._threads, device)
            self._benches[signature] = Bench(self._workers, setup, Lead())
        for other, bench in self._benches.items():
            if other != signature:
                bench.rest()
        return self._benches[signature]


def _settle(
    bench: Bench, results: dict[Path, Measured], holder: Path | None, holder_s: float
) -> None:
    """Time the batch's fastest again. A database ranks by latency, so those must be in order."""
    timed = {k: m.latency_s for k, m in results.items() if m.latency_s is not None}
    field = sorted(timed, key=timed.__getitem__)[:FINALISTS]
    samples = bench.play_off([*field, holder] if holder else field, PLAY_OFF_S)
    if not samples:
        return
    pace = holder if holder in samples else next(iter(samples))
    assert pace is not None
    pace_s = holder_s if pace == holder else timed[pace]
    latencies = {k: pace_s * timing.ratio(ours, samples[pace]) for k, ours in samples.items()}
    for kernel in field:
        failed = Measured(None, error="run: failed when it was timed again")
        results[kernel] = Measured(latencies[kernel]) if kernel in samples else failed
    bench.lead.holder = min(latencies.items(), key=lambda item: item[1])


def _adopt(artifact: Path, library: Path) -> None:
    """Make a library of our own: the artifact is deleted after its batch, and the best stays."""
    if artifact.suffix == ".so":
        shutil.copy(artifact, library)
    elif artifact.suffix == ".tar":
        with tempfile.TemporaryDirectory() as folder:
            tar.untar(str(artifact), folder)
            link(sorted(path for path in Path(folder).rglob("*") if path.is_file()), library)
    else:
        link([artifact], library)
