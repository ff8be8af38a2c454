"""Time schedules of random programs on this device: `python -m training.cost_model.collect`."""

import contextlib
import itertools
import math
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import click
import tvm

from benchmarks.peers import machine_name
from harl.build.pool import BuildPool, Built
from harl.build.workers import ForkServer
from harl.core.hardware import cpu
from harl.measure import timing
from harl.measure.arguments import arguments_of
from harl.measure.device_runner import DeviceRunner, KernelError
from harl.measure.devices import device_for, fleet_for
from harl.measure.fleet import Fleet
from harl.measure.reference import Reference, UntunableError
from harl.measure.settings import TIMEOUTS, TIMING
from harl.measure.timing_worker import Kernel
from harl.search_policies.sketches.plans.schedules import buildable
from harl.targets.cpu import expanded
from harl.targets.device import DeviceSpec
from harl.tir.operator import operator_of
from harl.tir.traces import to_json
from training.cost_model import timings
from training.cost_model.programs import FAMILIES, GPU_FAMILIES, Program, program
from training.cost_model.sampling import Candidate, Sampler

BUILD_S = 4.0
EARLIER_ROUNDS, ROUNDS = 3, 7
"""About so many, of all of a program's kernels in turn. The faster half get twice the samples."""


@click.command()
@click.option("--minutes", default=30.0, show_default=True)
@click.option("--target", help="Such as 'llvm -mcpu=haswell', for other instructions.")
@click.option("--family", multiple=True, type=click.Choice(sorted({*FAMILIES})), help="Only these.")
@click.option("--folder", type=Path, default=timings.FOLDER)
def main(minutes: float, target: str | None, family: tuple[str, ...], folder: Path) -> None:
    """Leave the machine to it. It adds to this device's file, and may be stopped at any time."""
    collect(minutes, target, folder, families=family)


def collect(
    minutes: float,
    target: str | None,
    folder: Path,
    names: Sequence[str] = (),
    families: Sequence[str] = (),
) -> int:
    """Gives the count of new timings. With `names`, it times those programs and no random ones."""
    ends_at, count = time.monotonic() + 60 * minutes, 0
    with contextlib.closing(ForkServer("harl.measure.local_worker")) as server:
        device, pool = device_for(expanded(target), None, server, print), BuildPool(server)
        gpu = device.gpu_info
        name = f"gpu-{gpu.name}" if gpu else machine_name(device.config).partition("-tvm-")[0]
        path = folder / f"{name.lower().replace(' ', '-')}.jsonl.xz"
        families = families or (GPU_FAMILIES if gpu else FAMILIES)

        def jobs() -> Iterator[_Job]:
            first = (
                max((x.number for x in timings.read(path)), default=-1) + 1 if path.exists() else 0
            )
            for number in range(len(names)) if names else itertools.count(first):
                if names:
                    found = Program(names[number], operator_of(names[number]).mod)
                else:
                    seed = zlib.crc32(path.name.encode())
                    found = program(number, seed, device.hardware, families)
                yield _Job(number, found, device, pool)
                if time.monotonic() >= ends_at:
                    return

        for timed in _timed(jobs()):
            timings.append(path, timed)
            click.echo(f"{timed.number}: {len(timed.trials)} timings of {timed.name}", err=True)
            count += len(timed.trials)
    if count:
        timings.compact(path)
    return count


@dataclass
class _Entry:
    drawn: timings.Drawn
    candidate: Candidate
    build: Future[Built | None]
    earlier_s: float | None = None


class _Job:
    """One program. Making it starts the builds of its first schedules."""

    def __init__(self, number: int, found: Program, device: DeviceSpec, pool: BuildPool) -> None:
        self._device = device if found.weights is None else device.for_network(2**40)
        self._pool, self._entries = pool, dict[str, _Entry]()
        hardware = replace(self._device.hardware, cache_bytes=cpu((), 1, local=True).cache_bytes)
        module = tvm.ir.save_json(found.mod)
        self.timed = timings.Timed(number, found.name, module, self._device.config, hardware, [])
        arguments = [
            replace(each, weight=n in (found.weights or ()))
            for n, each in enumerate(arguments_of(found.mod, found.inputs))
        ]
        self._reference = Reference(pool, self._device, found.mod, arguments, thorough=False)
        self._sampler = Sampler(found.mod, self._device.target, hardware, number)
        self._submit(self._sampler.first())

    def wait(self) -> None:
        wait([each.build for each in self._entries.values()])

    def time_first(self, fleet: Fleet) -> None:
        """It then starts the builds of its second schedules."""
        found = self._in_turn(fleet, EARLIER_ROUNDS)
        for key, (latency_s, _) in found.items():
            self._entries[key].earlier_s = latency_s
        timed = [(self._entries[key].candidate, each[0]) for key, each in found.items()]
        self._submit(self._sampler.second(timed))

    def time_all(self, fleet: Fleet) -> None:
        for key, (latency_s, error) in self._in_turn(fleet, ROUNDS).items():
            entry = self._entries[key]
            known = to_json(entry.candidate.candidate.trace), entry.drawn, latency_s, error
            self.timed.trials.append(timings.Trial(*known, entry.earlier_s))

    @contextlib.contextmanager
    def devices(self) -> Iterator[Fleet]:
        setup = self._reference.setup()
        with contextlib.closing(fleet_for(self._pool.server, self._device, setup, print)) as fleet:
            yield fleet
        for kernel in self._kernels():
            kernel.library.unlink()

    def _submit(self, candidates: Iterable[tuple[timings.Drawn, Candidate]]) -> None:
        timeout_s = BUILD_S if self._device.gpu is None else TIMEOUTS.cuda_build_s
        for drawn, each in candidates:
            build = self._pool.submit(buildable(each.candidate), self._device, timeout_s)
            self._entries[str(each.program)] = _Entry(drawn, each, build)

    def _kernels(self) -> list[Kernel]:
        self.wait()
        builds = {key: each.build.result() for key, each in self._entries.items()}
        return [
            Kernel(key, built.path) for key, built in builds.items() if built and not built.failure
        ]

    def _in_turn(self, fleet: Fleet, rounds: int) -> dict[str, tuple[float, float]]:
        """The latency of each kernel that is right, and the error of its logarithm."""
        while kernels := self._kernels():
            known_s = [
                each.earlier_s or each.candidate.predicted_s for each in self._entries.values()
            ]
            seconds = rounds * sum(max(each, 1.5 * TIMING.sample_s) for each in known_s)
            work = partial(DeviceRunner.in_turn, groups=[[x] for x in kernels], seconds=seconds)
            try:
                samples = fleet.run_last(work, math.inf) or []
            except KernelError as error:
                trace = to_json(self._entries.pop(error.kernel_id).candidate.candidate.trace)
                click.echo(f"{self.timed.number} failed: {error.failure.reason} {trace}", err=True)
                continue
            latencies_s = timing.paired_latencies(samples)
            return {
                kernel.id: (float(f"{latency_s:.4g}"), round(_error(own, samples), 3))
                for kernel, latency_s, own in zip(kernels, latencies_s, samples, strict=True)
            }
        return {}


def _error(own: Sequence[float], samples: Sequence[Sequence[float]]) -> float:
    """Of a median of ratios to the reference, or for the reference, to another kernel."""
    pace = max((each for each in samples if each is not own), key=len, default=own)
    noise = timing.Noise()
    noise.note(own, pace)
    return math.log(noise.margin(len(own))) / TIMING.clear_win


def _timed(jobs: Iterator[_Job]) -> Iterator[timings.Timed]:
    """The next program is prepared while kernels are built. Nothing runs while they are timed."""
    job = next(jobs, None)
    while job:
        job.wait()
        try:
            with job.devices() as fleet:
                job.time_first(fleet)
                if following := next(jobs, None):
                    following.wait()
                job.time_all(fleet)
        except UntunableError as error:
            click.echo(f"{job.timed.number} is left out: {error}", err=True)
            following = next(jobs, None)
        if job.timed.trials:
            yield job.timed
        job = following


if __name__ == "__main__":
    main()
