"""What the timing worker does: it holds one operator's data, and runs kernels on it."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from harl.measure import timing
from harl.measure.arguments import Argument, Precision, initial_values, mismatch

MAX_CALLS = 100_000


class Rig:
    """`answers` is where the reference's outputs are kept, so that they outlive a crash."""

    def __init__(
        self,
        threads: int,
        arguments: Sequence[Argument],
        precision: Precision,
        device: str,
        answers: Path,
    ) -> None:
        os.environ["TVM_NUM_THREADS"] = str(threads)
        rng = np.random.default_rng(0)
        self._arguments, self._precision, self._answers = arguments, precision, answers
        self._device = tvm.device(device, 0)
        self._initial = [initial_values(argument, precision, rng) for argument in arguments]
        self._tensors = [tvm.runtime.empty(a.shape, a.dtype, self._device) for a in arguments]
        self._changed = list(range(len(arguments)))
        self._expected = self._load_answers() if answers.exists() else None
        self._kernels: dict[Path, Any] = {}
        self._timers: dict[Path, timing.Timer] = {}

    def ready(self) -> None:
        """Nothing: making the data is not to count against a kernel's timeout."""

    def learn_answers(self, reference: Path) -> float:
        """Run the reference, whose outputs every later kernel must match. Gives its seconds."""
        seconds = self._run_afresh(reference)
        outputs = {
            str(i): np.frombuffer(data, np.uint8)
            for i, tensor in enumerate(self._tensors)
            if (data := tensor.numpy().tobytes()) != self._initial[i].tobytes()
        }
        np.savez(self._answers, **outputs)  # type: ignore[arg-type]
        self._expected = self._load_answers()
        return seconds

    def check(self, kernel: Path, keep: Sequence[Path]) -> tuple[float, str | None]:
        """Run a kernel once: its seconds, and what is wrong with what it left in any argument."""
        for path in self._kernels.keys() - {kernel, *keep}:
            del self._kernels[path]
            self._timers.pop(path, None)
        seconds = self._run_afresh(kernel)
        if self._expected is None:
            return seconds, None
        for argument, tensor, expected in zip(
            self._arguments, self._tensors, self._expected, strict=True
        ):
            if fault := mismatch(argument.name, tensor.numpy(), expected, self._precision):
                return seconds, fault
        pairs = enumerate(zip(self._expected, self._initial, strict=True))
        self._changed = [i for i, (after, before) in pairs if after is not before]
        return seconds, None

    def duel(self, contender: Path, best: Path) -> tuple[list[float], list[float]]:
        return timing.duel(self._timer(contender), self._timer(best))

    def play_off(self, kernels: Sequence[Path], seconds: float) -> list[list[float]]:
        return timing.play_off([self._timer(kernel) for kernel in kernels], seconds)

    def _load_answers(self) -> list[Any]:
        with np.load(self._answers) as outputs:
            return [
                outputs[str(i)].view(array.dtype).reshape(array.shape)
                if str(i) in outputs
                else array
                for i, array in enumerate(self._initial)
            ]

    def _run_afresh(self, kernel: Path) -> float:
        for index in self._changed:
            self._tensors[index].copyfrom(self._initial[index])
        self._changed = list(range(len(self._tensors)))
        return self._run(self._load(kernel).main)

    def _load(self, kernel: Path) -> Any:
        if kernel not in self._kernels:
            self._kernels[kernel] = tvm.runtime.load_module(str(kernel))
        return self._kernels[kernel]

    def _run(self, function: Any) -> float:
        began = time.perf_counter()
        function(*self._tensors)
        self._device.sync()
        return time.perf_counter() - began

    def _timer(self, kernel: Path) -> timing.Timer:
        if kernel not in self._timers:
            self._timers[kernel] = self._new_timer(self._load(kernel))
        return self._timers[kernel]

    def _new_timer(self, module: Any) -> timing.Timer:
        """TVM's evaluator adds a call to each sample, so only quick kernels are timed with it."""
        function, calls = module.main, 0

        def sample() -> float:
            nonlocal calls
            if calls < 4:
                seconds = self._run(function)
            else:
                evaluator = module.time_evaluator(module.entry_name, self._device, number=calls)
                seconds = max(float(evaluator(*self._tensors).mean), 1e-10)
            quick = not calls and seconds < timing.SAMPLE_S / 3
            calls = min(math.ceil(timing.SAMPLE_S / seconds), MAX_CALLS)
            return sample() if quick else seconds

        return sample
