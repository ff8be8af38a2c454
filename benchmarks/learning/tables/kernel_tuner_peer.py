"""Kernel Tuner's strategies on a table, in its own simulation mode and with their defaults."""

import contextlib
import gzip
import io
import json
import multiprocessing
import random
import tempfile
import warnings
from pathlib import Path
from typing import Any

import kernel_tuner
import numpy as np
from kernel_tuner.interface import Options, strategy_map
from kernel_tuner.util import TuningBudget

STRATEGIES = (
    *("random_sample", "genetic_algorithm", "diff_evo", "pso", "firefly_algorithm", "mls"),
    *("greedy_mls", "greedy_ils", "ordered_greedy_mls", "simulated_annealing", "dual_annealing"),
    *("basinhopping", "hybrid_vndx", "adaptive_tabu_greywolf", "bayes_opt"),
)
VERSION = kernel_tuner.__version__


def trials_of(
    path: Path, strategy: str, wanted_s: float, seeds: int, most: int
) -> list[int | None]:
    """For each seed, the distinct kernels that it has tried by its first that is fast enough."""
    stored, runs = json.loads(text := gzip.decompress(path.read_bytes())), _Runs()
    runs.strategy, runs.wanted_ms, runs.seeds, runs.most = strategy, wanted_s * 1e3, seeds, most
    names = stored["tune_params_keys"]

    def is_in_table(knobs: dict[str, int]) -> bool:
        return ",".join(str(knobs[name]) for name in names) in stored["cache"]

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        (cache := Path(folder) / "cache.json").write_bytes(text)
        with warnings.catch_warnings(action="ignore"):
            kernel_tuner.tune_kernel(
                stored["kernel_name"],
                f"__global__ void {stored['kernel_name']}() {{}}",
                stored["problem_size"],
                [],
                {name: stored["tune_params"][name] for name in names},
                restrictions=is_in_table,
                strategy=runs,
                cache=str(cache),
                simulation_mode=True,
                quiet=True,
            )
    return runs.trials


class _ReachedError(BaseException):
    """It ends a strategy, whatever that catches."""


class _Runs:
    """A strategy that runs another once for each seed, so that the table is read only once.

    Each run has a process of its own. Kernel Tuner's search space remembers the kernels that were
    visited and offers them as random neighbours, so one run would lead the next to its best.
    """

    strategy: str
    wanted_ms: float
    seeds: int
    most: int

    def __init__(self) -> None:
        self.trials: list[int | None] = []

    def tune(self, space: Any, runner: Any, options: Any) -> list[Any]:
        context = multiprocessing.get_context("fork")
        count = context.Value("i")

        def run(seed: int) -> None:
            count.value = self._trials(seed, space, runner, options)

        for seed in range(self.seeds):
            (child := context.Process(target=run, args=[seed])).start()
            child.join()
            if child.exitcode:
                raise RuntimeError(f"{self.strategy} failed with seed {seed}.")
            self.trials.append(count.value or None)
        return []

    def _trials(self, seed: int, space: Any, runner: Any, options: Any) -> int:
        """0 if it finds no kernel that is fast enough."""
        run = runner.run

        def watched(configurations: Any, options: Any) -> list[Any]:
            results = []
            for each in configurations:
                (result,) = run([each], options)
                if result and "__error__" not in result and result["time"] <= self.wanted_ms:
                    raise _ReachedError
                results.append(result)
            return results

        runner.run = watched
        random.seed(seed)
        np.random.seed(seed)
        options.update(budget=TuningBudget(None, self.most), max_fevals=self.most, seed=seed)
        options.strategy_options = Options(max_fevals=self.most)
        try:
            strategy_map[self.strategy].tune(space, runner, options)
        except _ReachedError:
            return len(runner.visited_results)
        return 0
