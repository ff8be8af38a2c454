"""What a timing worker does: it holds the data, and runs kernels on it. It serves either TVM."""

import functools
import itertools
import math
import os
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from harl.build.workers import WorkerError
from harl.core.dtypes import Array
from harl.measure import timing
from harl.measure.answers import Answers
from harl.measure.check import Argument, Precision, Role, is_within, margin_of, mismatch, slack_of
from harl.measure.probes import Inputs, Kind, Outputs, Probe, chosen
from harl.measure.settings import CHECK, TIMING

if TYPE_CHECKING:
    from harl.kernels.program import Program

Device: TypeAlias = Any
Module: TypeAlias = Any
Tensor: TypeAlias = Any


@dataclass(frozen=True)
class Kernel:
    id: str
    library: Path
    latency_s: float = field(default=math.inf, compare=False)
    """On its task's scale, once it has been timed."""
    arguments: range | None = None
    """Which are its own, where the data is that of several operators."""


@dataclass(frozen=True)
class Setup:
    arguments: Sequence[Argument]
    threads: int
    precision: Precision = field(default_factory=Precision)
    answers: Answers | None = None
    """Without them, nothing is checked."""
    kind: str = "cpu"
    index: int = 0
    cold_bytes: int = 0
    first_timeout_s: float | None = None
    """For a run, while no kernel's latency is known."""
    calls: Sequence[Sequence[int]] = ()
    """Each call's arguments, if there are several. A latency is then their geometric mean."""
    probes: int = 1
    """The runs of one check."""
    pool: bytes = b""
    """The library of HARL's thread pool, if that is to run the kernels."""
    neighbour: bytes = b""
    """The library of measure/neighbour.py, if a kernel is timed as a network's."""


Call = tuple[Kernel, tuple[int, ...]]
"""A kernel, and which of the arguments it is given."""


class TimingWorker(ABC):
    def __init__(self, setup: Setup, marker: Path) -> None:
        """The `marker` names the kernel that is being timed, in case that ends this process."""
        os.environ["TVM_NUM_THREADS"] = str(setup.threads)
        self._setup, self._marker = setup, os.open(marker, os.O_WRONLY | os.O_CREAT)
        self._device = self._open_device()
        self._far = setup.kind != "cpu"
        self._tensors: list[Tensor] = []
        self._inputs = Inputs(setup.arguments, setup.precision)
        self._answers: dict[Probe, Outputs] = {}
        self._margins: dict[tuple[Probe, int], Array] = {}
        self._holds: dict[int, Probe] = {}
        """The arguments that are known to be as some probe starts them."""
        self._modules: dict[Kernel, Module] = {}
        self._last_s: dict[Call, float] = {}
        weight_bytes = sum(each.bytes for each in setup.arguments if each.weight) or math.inf
        self._copies = int(min(setup.cold_bytes // weight_bytes, TIMING.weight_copies))

    def ready(self) -> None:
        """Make the data. That is not to count against a kernel's timeout."""
        if self._tensors:
            return
        setup = self._setup
        if setup.answers is not None:
            self._answers, self._slack = setup.answers.read(setup.arguments)
        self._timed_on = next(iter(self._answers), self._inputs.first)
        self._initial = self._inputs.of(self._timed_on, keep=True)
        self._tensors = [self._empty(each.shape, each.dtype) for each in setup.arguments]

    def write_answers(self, reference: Kernel, answers: Answers) -> float:
        """Choose the probes, and give the reference's seconds on the first."""
        self.ready()
        setup, precision, runs_s = self._setup, self._setup.precision, list[float]()

        def answer(probe: Probe) -> Outputs:
            self._inputs.forget()
            return outputs_for(probe, self._inputs.of(probe, keep=True))

        def outputs_for(probe: Probe, starts: Sequence[Array]) -> Outputs:
            runs_s.append(self._run_afresh(reference, probe, starts))
            ends = enumerate(tensor.numpy() for tensor in self._tensors)
            return {
                n: each
                for n, each in ends
                if setup.arguments[n].role is Role.OUTPUT or each.tobytes() != starts[n].tobytes()
            }

        def in_time() -> bool:
            return sum(runs_s[1:]) < CHECK.choosing_s

        def slack(probe: Probe, outputs: Outputs) -> Outputs:
            rounds = precision.rounds or (precision.sums and probe.kind is Kind.SAMPLES)
            is_plain = probe.kind is Kind.PLAIN and not precision.feedback
            if not rounds or (is_plain and not precision.thorough):
                return {}
            nudged = [outputs_for(probe, each) for each in self._inputs.nudged(probe)]
            found = {
                n: slack_of(each, [other.get(n, each) for other in nudged], precision)
                for n, each in outputs.items()
            }
            return {n: each for n, each in found.items() if each is not None}

        for place, probe, outputs in chosen(
            setup.arguments, precision, self._inputs, answer, in_time
        ):
            answers.write(place, probe, outputs, slack(probe, outputs), runs_s[0])
        return runs_s[0]

    def cross_check(self, source_json: str, answers: Answers) -> str | None:
        """How the answers for the small integers differ from the evaluator's, if they do."""
        from harl.measure.cross_check import disagreement  # Other workers are spared the import.

        setup = self._setup
        outputs, slack = answers.read(setup.arguments)
        if (probe := next((each for each in outputs if each.kind is Kind.PLAIN), None)) is None:
            return None
        read, own = functools.partial(self._program, source_json), (outputs[probe], slack[probe])
        return disagreement(read, setup.calls[0], self._inputs.of(probe), own, setup.precision)

    def load(self, kernel: Kernel, keep: Sequence[Kernel]) -> None:
        """Have a kernel ready to run, and forget all others but those to `keep`."""
        for other in self._modules.keys() - {kernel, *keep}:
            del self._modules[other]
            for call in self._calls(other):
                self._last_s.pop(call, None)
        self._module(kernel)

    def check(self, kernel: Kernel) -> float | str:
        """Run a kernel on each probe: its seconds, or what is wrong with any argument after one."""
        runs_s = []
        for probe in self._answers or [self._timed_on]:
            starts = self._starts(probe)
            runs_s.append(self._run_afresh(kernel, probe, starts))
            for index in range(len(self._tensors)) if self._answers else ():
                if fault := self._fault(probe, index, starts):
                    return fault if probe == self._timed_on else f"{fault}, on {probe.kind.value}"
                self._holds |= {} if index in self._answers[probe] else {index: probe}
        if len(runs_s) > 1:
            self._start(self._timed_on, self._initial)
        seconds = min(runs_s)
        if self._far and seconds < TIMING.far_sample_s:
            return self._sample(kernel)
        return seconds

    def pace(self, kernel: Kernel) -> float | str:
        """The same for a kernel that was right before, once it is warm."""
        checked = self.check(kernel)
        return checked if self._far or isinstance(checked, str) else self._sample(kernel)

    def paired(self, candidate: Kernel, incumbent: Kernel) -> tuple[list[float], list[float]]:
        return timing.paired(lambda: self._sample(candidate), lambda: self._sample(incumbent))

    def in_turn(self, groups: Sequence[Sequence[Kernel]], seconds: float) -> list[list[float]]:
        """A group's sample is the sum of its kernels'."""
        timers = [functools.partial(lambda ks: sum(map(self._sample, ks)), g) for g in groups]
        return timing.in_turn(timers, seconds)

    @abstractmethod
    def _open_device(self) -> Device: ...

    @abstractmethod
    def _open(self, library: Path) -> Module: ...

    @abstractmethod
    def _entry(self, module: Module) -> Callable[..., object]: ...

    @abstractmethod
    def _empty(self, shape: Sequence[int], dtype: str) -> Tensor:
        """On the device."""

    @abstractmethod
    def _program(self, source_json: str) -> "Program":
        """Of what this TVM has saved as JSON."""

    def _given(self, call: Call) -> list[Tensor]:
        return [self._tensors[i] for i in call[1]]

    def _starts(self, probe: Probe) -> Sequence[Array]:
        return self._inputs.of(probe)

    def _reset(self, probe: Probe, index: int, starts: Sequence[Array]) -> None:
        self._tensors[index].copyfrom(starts[index])

    def _fault(self, probe: Probe, index: int, starts: Sequence[Array]) -> str | None:
        tensor, expected = self._tensors[index], self._answers[probe].get(index, starts[index])
        is_shared = not self._far and expected.dtype.isbuiltin == 1
        actual = np.from_dlpack(tensor) if is_shared else tensor.numpy()
        name, slack = self._setup.arguments[index].name, self._slack[probe].get(index)
        if index in self._answers[probe] and expected.dtype in ("float32", "float64"):
            if (probe, index) not in self._margins and not np.array_equal(actual, expected):
                self._margins[probe, index] = margin_of(expected, self._setup.precision, slack)
            margin = self._margins.get((probe, index))
            if margin is None or is_within(actual, expected, margin):
                return None
        return mismatch(name, actual, expected, self._setup.precision, slack)

    def _module(self, kernel: Kernel) -> Module:
        if kernel not in self._modules:
            self._modules[kernel] = self._open(kernel.library)
        return self._modules[kernel]

    def _start(self, probe: Probe, starts: Sequence[Array]) -> None:
        for index in range(len(self._tensors)):
            if self._holds.get(index) != probe:
                self._reset(probe, index, starts)
        written = self._answers.get(probe, {})
        self._holds = {index: probe for index in range(len(self._tensors)) if index not in written}

    def _run_afresh(self, kernel: Kernel, probe: Probe, starts: Sequence[Array]) -> float:
        self._start(probe, starts)
        self._holds = {}
        runs_s = {call: self._run(call) for call in self._calls(kernel)}
        self._last_s |= runs_s if self._far else {}
        return _mean(list(runs_s.values()))

    def _calls(self, kernel: Kernel) -> list[Call]:
        every = self._setup.calls or [kernel.arguments or range(len(self._setup.arguments))]
        return [(kernel, tuple(places)) for places in every]

    def _run(self, call: Call) -> float:
        function, tensors = self._entry(self._module(call[0])), self._given(call)
        began = time.perf_counter()
        function(*tensors)
        self._device.sync()
        return time.perf_counter() - began

    def _sample(self, kernel: Kernel) -> float:
        os.pwrite(self._marker, f"{kernel.id}\n".encode(), 0)
        return _mean(list(map(self._timed, self._calls(kernel))))

    def _timed(self, call: Call) -> float:
        """A clock can stand still or jump. No kernel takes no time."""
        for _ in range(TIMING.retakes):
            is_inside = self._copies > 1 or self._setup.neighbour
            seconds = self._cold(call) if is_inside else self._warm(call)
            if 0 < seconds < math.inf:
                self._last_s[call] = seconds
                return seconds
        raise WorkerError(f"the device's clock gave {seconds} s, {TIMING.retakes} times in a row")

    def _warm(self, call: Call) -> float:
        """TVM's evaluator adds a call to each sample, so only quick kernels are timed with it."""
        quick_s = TIMING.far_sample_s if self._far else TIMING.sample_s / 3
        if (last_s := self._last_s.get(call)) is None or last_s >= quick_s:
            self._last_s[call] = self._run(call)
            if last_s is not None or self._last_s[call] >= quick_s:
                return self._last_s[call]
        return self._evaluated(call, number=self._repeats(call))

    def _cold(self, call: Call) -> float:
        """With weights that the caches no longer hold. Here, copies of them take turns.

        Before each call a neighbour takes its other arguments, which counts as far as it has to
        fetch them from other cores.
        """
        if self._far:
            flushed = self._setup.cold_bytes // 2
            return self._evaluated(call, number=1, repeat=3, cache_flush_bytes=flushed)
        function, count = self._entry(self._module(call[0])), self._repeats(call)
        calls = [[each[i] for i in call[1]] for each in itertools.islice(self._turns, count)]
        neighbour, own_s = self._neighbour(call[1]), 0.0
        neighbour()
        began = time.perf_counter()
        for tensors in calls:
            own_s -= time.perf_counter()
            function(*tensors)
            own_s += time.perf_counter()
            neighbour()
        ended = time.perf_counter()
        neighbour()
        return max((ended - began) / count - (time.perf_counter() - ended), own_s / count)

    def _neighbour(self, _arguments: Sequence[int]) -> Callable[[], object]:
        """It writes those that are no weights, as the kernels before and after this one would."""
        return lambda: None

    @functools.cached_property
    def _turns(self) -> Iterator[list[Tensor]]:
        if self._copies <= 1:
            return itertools.repeat(self._tensors)
        parts = list(zip(self._setup.arguments, self._initial, self._tensors, strict=True))
        copies = [
            [
                self._empty(x.shape, x.dtype).copyfrom(values) if x.weight else held
                for x, values, held in parts
            ]
            for _ in range(self._copies)
        ]
        return itertools.cycle(copies)

    def _repeats(self, call: Call) -> int:
        last_s = self._last_s.get(call) or self._run(call)
        sample_s = TIMING.sample_s / max(len(self._setup.calls), 1)
        return min(math.ceil(sample_s / max(last_s, 1e-9)), TIMING.max_calls)

    def _evaluated(self, call: Call, **options: int) -> float:
        module = self._module(call[0])
        evaluator = module.time_evaluator(module.entry_name, self._device, **options)
        return float(evaluator(*self._given(call)).median)


def _mean(seconds: Sequence[float]) -> float:
    return (
        statistics.geometric_mean(seconds)
        if len(seconds) > 1 and min(seconds) > 0
        else min(seconds)
    )
