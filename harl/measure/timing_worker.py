"""What the timing worker does: it holds one operator's data, and runs kernels on it."""

from __future__ import annotations

import functools
import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from harl.core.dtypes import Array
from harl.measure import timing
from harl.measure.check import Argument, Domain, Precision, initial_values, mismatch

MAX_CALLS = 100_000
FAR_CALL_S = 0.1
"""A call on a GPU or over a network must take this long for our own clock to time it."""
MAX_COPIES = 256
RETAKES = 4
MAX_UNDEFINED = 1 / 4


@dataclass(frozen=True)
class Setup:
    arguments: Sequence[Argument]
    precision: Precision
    answers: Path
    """Where the reference's outputs are kept, so that they outlive a crash."""
    threads: int
    device: str = "cpu"
    index: int = 0
    cold_bytes: int = 0


class Rig:
    def __init__(self, setup: Setup) -> None:
        os.environ["TVM_NUM_THREADS"] = str(setup.threads)
        self._setup = setup
        self._device = tvm.device(setup.device, setup.index)
        self._far = setup.device != "cpu"
        self._tensors: list[Any] = []
        self._kernels: dict[Path, Any] = {}
        self._last_s: dict[Path, float] = {}
        weight_bytes = sum(each.bytes for each in setup.arguments if each.weight)
        self._copies = min(setup.cold_bytes // weight_bytes, MAX_COPIES) if weight_bytes else 0

    def ready(self) -> None:
        """Make the data. That is not to count against a kernel's timeout."""
        if self._tensors:
            return
        setup, domain = self._setup, Domain.SIGNED
        if setup.answers.exists():
            with np.load(setup.answers) as stored:
                domain = Domain(int(stored["domain"]))
        self._make_data(domain)
        self._expected = self._load_answers() if setup.answers.exists() else None
        self._tensors = [tvm.runtime.empty(a.shape, a.dtype, self._device) for a in setup.arguments]

    def learn_answers(self, reference: Path) -> float:
        """Run the reference, whose outputs every later kernel must match. Gives its seconds.

        A NaN matches any other, so the data is chosen to give few.
        """
        self.ready()
        fewest = math.inf
        for domain in Domain:
            if domain is not Domain.SIGNED:
                self._make_data(domain)
            seconds = self._run_afresh(reference)
            arrays = enumerate(tensor.numpy() for tensor in self._tensors)
            outputs = {i: a for i, a in arrays if a.tobytes() != self._initial[i].tobytes()}
            undefined = max((float(np.mean(~np.isfinite(a))) for a in outputs.values()), default=0)
            if undefined < fewest:
                data = {str(i): np.frombuffer(a.tobytes(), np.uint8) for i, a in outputs.items()}
                np.savez(self._setup.answers, domain=domain.value, **data)  # type: ignore[arg-type]
            if (fewest := min(fewest, undefined)) <= MAX_UNDEFINED:
                break
        self._tensors = []
        return seconds

    def load(self, kernel: Path, keep: Sequence[Path]) -> None:
        """Have a kernel ready to run, and forget all others but those to `keep`."""
        self.ready()
        for path in self._kernels.keys() - {kernel, *keep}:
            del self._kernels[path]
            self._last_s.pop(path, None)
        self._module(kernel)

    def check(self, kernel: Path) -> tuple[float, str | None]:
        """Run a kernel once: its seconds, and what is wrong with what it left in any argument."""
        seconds = self._run_afresh(kernel)
        if self._expected is not None:
            for index, expected in enumerate(self._expected):
                if fault := self._fault(index, expected):
                    return seconds, fault
            pairs = enumerate(zip(self._expected, self._initial, strict=True))
            self._changed = [i for i, (after, before) in pairs if after is not before]
        if self._far and seconds < FAR_CALL_S:
            self._last_s[kernel] = seconds
            seconds = self._sample(kernel)
        return seconds, None

    def pace(self, kernel: Path) -> float:
        """The seconds that a kernel which is known to be right takes here, now."""
        self.load(kernel, [])
        seconds, fault = self.check(kernel)
        if fault:
            raise RuntimeError(f"a kernel that was right before has {fault}")
        return seconds if self._far else self._sample(kernel)

    def duel(self, contender: Path, best: Path) -> tuple[list[float], list[float]]:
        return timing.duel(lambda: self._sample(contender), lambda: self._sample(best))

    def play_off(self, kernels: Sequence[Path], seconds: float) -> list[list[float]]:
        if not self._tensors:
            self.pace(kernels[0])  # This worker has replaced one that crashed.
        return timing.play_off([functools.partial(self._sample, k) for k in kernels], seconds)

    def _make_data(self, domain: Domain) -> None:
        rng, setup = np.random.default_rng(0), self._setup
        self._initial = [initial_values(a, setup.precision, rng, domain) for a in setup.arguments]
        self._changed = list(range(len(setup.arguments)))

    def _open(self, kernel: Path) -> Any:
        return tvm_ffi.load_module(str(kernel), keep_module_alive=False)

    def _reset(self, index: int) -> None:
        self._tensors[index].copyfrom(self._initial[index])

    def _fault(self, index: int, expected: Array) -> str | None:
        name, actual = self._setup.arguments[index].name, self._tensors[index].numpy()
        return mismatch(name, actual, expected, self._setup.precision)

    def _load_answers(self) -> list[Array]:
        with np.load(self._setup.answers) as outputs:
            return [
                outputs[str(i)].view(array.dtype).reshape(array.shape)
                if str(i) in outputs
                else array
                for i, array in enumerate(self._initial)
            ]

    def _module(self, kernel: Path) -> Any:
        if kernel not in self._kernels:
            self._kernels[kernel] = self._open(kernel)
        return self._kernels[kernel]

    def _run_afresh(self, kernel: Path) -> float:
        for index in self._changed:
            self._reset(index)
        self._changed = list(range(len(self._tensors)))
        return self._run(kernel)

    def _run(self, kernel: Path) -> float:
        function = self._module(kernel).main
        began = time.perf_counter()
        function(*self._tensors)
        self._device.sync()
        return time.perf_counter() - began

    def _sample(self, kernel: Path) -> float:
        """A clock can stand still or jump. No kernel takes no time."""
        for _ in range(RETAKES):
            if (
                0
                < (seconds := self._cold(kernel) if self._copies > 1 else self._warm(kernel))
                < math.inf
            ):
                self._last_s[kernel] = seconds
                return seconds
        raise RuntimeError(f"the device's clock gave {seconds} s, {RETAKES} times in a row")

    def _warm(self, kernel: Path) -> float:
        """TVM's evaluator adds a call to each sample, so only quick kernels are timed with it."""
        quick_s = FAR_CALL_S if self._far else timing.SAMPLE_S / 3
        if (last_s := self._last_s.get(kernel)) is None or last_s >= quick_s:
            self._last_s[kernel] = self._run(kernel)
            if last_s is not None or self._last_s[kernel] >= quick_s:
                return self._last_s[kernel]
        return float(self._evaluator(kernel, number=self._calls(kernel))(*self._tensors).mean)

    def _cold(self, kernel: Path) -> float:
        """With weights that the caches no longer hold. Here, copies of them take turns."""
        if self._far:
            flushed = self._setup.cold_bytes // 2
            evaluator = self._evaluator(kernel, number=1, repeat=3, cache_flush_bytes=flushed)
            return float(evaluator(*self._tensors).median)
        function, calls, turns = self._module(kernel).main, self._calls(kernel), self._turns
        began = time.perf_counter()
        for tensors in itertools.islice(turns, calls):
            function(*tensors)
        return (time.perf_counter() - began) / calls

    @functools.cached_property
    def _turns(self) -> Iterator[list[Any]]:
        parts = list(zip(self._setup.arguments, self._initial, self._tensors, strict=True))
        copies = [
            [tvm.runtime.tensor(values) if each.weight else held for each, values, held in parts]
            for _ in range(self._copies)
        ]
        return itertools.cycle(copies)

    def _calls(self, kernel: Path) -> int:
        last_s = self._last_s.get(kernel) or self._run(kernel)
        return min(math.ceil(timing.SAMPLE_S / max(last_s, 1e-9)), MAX_CALLS)

    def _evaluator(self, kernel: Path, **options: int) -> Any:
        module = self._module(kernel)
        return module.time_evaluator(module.entry_name, self._device, **options)
