"""Each thread's work on a CPU of many cores, by count: `python -m benchmarks.balance`.

The kernels are compiled for so many cores, with no trial, and count their own operations on data
while the network runs here. A thread is given the tasks that the pool starts it with.
"""

import ctypes
import dataclasses
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click
import numpy as np

import harl
from benchmarks.turns import table
from harl.kernels import nest
from harl.kernels.expr import INDEX
from harl.runtime import toolchain
from harl.tir.statements import Printer
from harl.workloads import models

_LOOPS, _TASKS, _WITHIN = 4096, 1024, 1.15
_COUNTER = f"""
long counts[{_LOOPS}][{_TASKS}];
int count_work(int loop, int task, int n) {{ return __sync_fetch_and_add(&counts[loop][task], n); }}
"""


class Loop(NamedTuple):
    kernel: str
    tasks: int
    """1 for what lies outside a kernel's parallel loops."""


class Counter:
    def __init__(self) -> None:
        self._loops = list[Loop]()
        with tempfile.TemporaryDirectory() as folder:
            source = toolchain.written(Path(folder), {"counter.c": _COUNTER.encode()})
            library = toolchain.link(None, Path(folder), "-x", "c", *source)
            handle = ctypes.CDLL(str(library), os.RTLD_GLOBAL)
        self.counts = np.ctypeslib.as_array(
            (ctypes.c_long * _TASKS * _LOOPS).in_dll(handle, "counts")
        )

    def counting(self, kernel: nest.Nest, arguments: Sequence[Any]) -> nest.Nest:
        shapes = ("x".join(map(str, each.shape)) for each in (arguments[0], arguments[-1]))
        name = f"{'>'.join(shapes)} ({len(self._loops)})"

        def place(tasks: int) -> nest.Value:
            self._loops.append(Loop(name, tasks))
            return nest.Value(INDEX, 1, len(self._loops) - 1)

        def counted(body: Sequence[nest.Statement], *where: nest.Value) -> list[nest.Statement]:
            work = nest.Value(INDEX, 1, sum(map(_is_work, body)))
            new: list[nest.Statement] = []
            new += [nest.Call(nest.Value("int32"), "count_work", "", [*where, work])] * bool(
                work.constant
            )
            for each in body:
                if isinstance(each, nest.Loop) and each.parallel:
                    own = place(int(each.count.constant or 0)), each.counter
                    each = dataclasses.replace(each, body=counted(each.body, *own))
                elif isinstance(each, nest.Loop | nest.If):
                    each = dataclasses.replace(each, body=counted(each.body, *where))
                new.append(each)
            return new

        return dataclasses.replace(
            kernel, body=counted(kernel.body, place(1), nest.Value(INDEX, 1, 0))
        )

    def kernels(self, cores: int) -> dict[str, tuple[float, float]]:
        """The mean and the busiest thread's work in each kernel, over all its calls."""
        found = dict[str, tuple[float, float]]()
        for (name, tasks), counts in zip(self._loops, self.counts, strict=False):
            threads, (mean, most) = min(cores, tasks), found.get(name, (0, 0))
            shares = np.add.reduceat(counts[:tasks], np.arange(threads) * tasks // threads)
            found[name] = mean + shares.sum() / cores, most + shares.max()
        return {name: each for name, each in found.items() if each[0]}


def _is_work(x: nest.Statement) -> bool:
    is_data = isinstance(x, nest.Compute) and x.result.dtype != INDEX and x.op != "broadcast"
    return is_data or isinstance(x, nest.Load | nest.Store)


def counted(
    model: Any, inputs: Sequence[Any], cores: int, counter: Counter
) -> dict[str, tuple[float, float]]:
    stock = Printer.body

    def body(printer: Printer, kernel: nest.Nest, arguments: Sequence[Any], sizes: Any) -> Any:
        return stock(printer, counter.counting(kernel, arguments), arguments, sizes)

    # A local target's count of cores would be lowered to this machine's.
    with (
        mock.patch.object(Printer, "body", body),
        mock.patch("harl.measure.devices.claim_threads", int),
    ):
        target = f"llvm -num-cores={cores}"
        net = harl.tune_network(model, inputs, target, max_trials=0, verbose=False)
    counter.counts[:] = 0
    net(*inputs)
    return counter.kernels(cores)


@click.command()
@click.argument("names", nargs=-1)
@click.option("--cores", multiple=True, default=(8, 16, 64), show_default=True)
def main(names: tuple[str, ...], cores: tuple[int, ...]) -> None:
    counter, rows = Counter(), []
    for name in names or ("bert", "resnet50"):
        model, inputs = models.parse(name).build()
        for count in cores:
            kernels = counted(model, inputs, count, counter)
            total, busiest = np.sum(list(kernels.values()), axis=0)
            even = sum(mean for mean, most in kernels.values() if most <= _WITHIN * mean) / total
            rows.append(
                [name, str(count), f"{even:.0%}", f"{busiest / total:.2f}", f"{total * count:.3g}"]
            )
            for kernel, (mean, most) in kernels.items():
                if most - _WITHIN * mean > 0.001 * total:
                    click.echo(
                        f"{name} {count} {kernel}: {mean / total:.1%}, {most / mean:.2f}", err=True
                    )
    header = "", "Threads", "Work in kernels within 15%", "Busiest over the mean", "Operations"
    click.echo(table(list(header), rows))


if __name__ == "__main__":
    main()
