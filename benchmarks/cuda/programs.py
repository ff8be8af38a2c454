"""The first choices for programs that no library has: `python -m benchmarks.cuda.programs`."""

from concurrent.futures import ThreadPoolExecutor

import click

from benchmarks.cuda.proposals import source_of, uses_tensor_cores
from benchmarks.programs.suite import chosen, program
from benchmarks.turns import table
from harl.build.cuda import compile_cubin
from harl.core.hardware import usable_cores
from harl.search_policies.sketches.plans.schedules import first_choice
from harl.search_policies.sketches.settings import THOROUGH
from harl.targets.cuda import cuda_target
from harl.targets.hardware import hardware_of
from harl.tir.operator import operator_of

ARCHS = "sm_75", "sm_86", "sm_87", "sm_90"


@click.command()
@click.argument("names", nargs=-1)
@click.option("--arch", "archs", multiple=True, default=ARCHS, show_default=True)
def main(names: tuple[str, ...], archs: tuple[str, ...]) -> None:
    """Compile each to a cubin. It needs nvcc, and no GPU. NAMES are programs or their families."""

    def cell(source: str, arch: str) -> str:
        cubin = compile_cubin(source, arch)
        launches = source.count("__launch_bounds__") // 2  # Each is declared, and then defined.
        return f"{launches}, {cubin.registers}" + ", tensor cores" * uses_tensor_cores(cubin)

    rows, failed = [], 0
    with ThreadPoolExecutor(usable_cores()) as pool:
        for name in chosen(names):
            mod, cells = operator_of(list(program(name).definition), None, "cuda").mod, []
            for arch in archs:
                target = cuda_target({"kind": "cuda", "arch": arch}, None)
                kernel = first_choice(mod, hardware_of(target), THOROUGH).mod
                cells.append(pool.submit(cell, source_of(kernel, target), arch))
            failed += sum(each.exception() is not None for each in cells)
            rows.append([f"`{name}`", *(str(x.exception() or x.result()) for x in cells)])
            click.echo(" | ".join(rows[-1]), err=True)
    click.echo(table(["Launches, and registers", *archs], rows))
    if failed:
        raise click.ClickException(f"{failed} first choice(s) spill, or don't compile.")


if __name__ == "__main__":
    main()
