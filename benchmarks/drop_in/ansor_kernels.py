"""Ansor's side of a heat, under an old TVM. It times a kernel whenever its name is sent."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import tvm
from tvm import auto_scheduler

from benchmarks.drop_in.subjects import subject
from benchmarks.heats import check
from benchmarks.peers import PeerRun, fresh_run, peer_run
from benchmarks.programs.program import Program, shape_of
from benchmarks.resuming import result_path
from benchmarks.suites import EARLY_TRIALS, LONG, LONG_TRIALS
from benchmarks.turns import warmed_turn_s
from harl.runtime.threads import claim_threads
from harl.search_policies.ansor.carrier import without_text
from harl.search_policies.ansor.steps import Step, state_of


def this_cpu() -> dict[str, Any]:
    os.environ.setdefault("TOPHUB_LOCATION", "NONE")
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    return {"kind": "llvm", "mcpu": cpu, "num-cores": claim_threads(None)}


def task_of(name: str, program: Program, target: dict[str, Any]) -> auto_scheduler.SearchTask:
    """Its integers are the program's own, since they are indices."""
    key = json.dumps([name, 0])
    auto_scheduler.workload_registry.register_workload_tensors(key, list(program.definition))
    pairs = zip(program.definition, program.inputs, strict=False)
    integers = {t.op.name: tvm.nd.array(x.numpy()) for t, x in pairs if not x.is_floating_point()}
    return auto_scheduler.SearchTask(
        workload_key=key, target=f"llvm -mcpu={target['mcpu']}", task_inputs=integers
    )


def checked_call(
    task: auto_scheduler.SearchTask, program: Program, side: str, steps: list[Step]
) -> Callable[[], object]:
    built = tvm.build(*task.compute_dag.apply_steps_from_state(state_of(task, steps)), task.target)
    output = np.full(shape_of(program.definition[-1]), 7, str(program.definition[-1].dtype))
    arrays = [*(tvm.nd.array(each.numpy()) for each in program.inputs), tvm.nd.array(output)]
    (call := partial(built, *arrays))()
    check(side, torch.from_numpy(arrays[-1].numpy()), program.expected())
    return call


@click.command()
@click.argument("name")
@click.argument("folder", type=Path)
@click.option("--long", is_flag=True)
def main(name: str, folder: Path, long: bool) -> None:
    """Tune NAME, print the sides and `HarlPolicy`'s time, and then answer each side's name."""
    target, path = this_cpu(), result_path(folder, name, "harl-policy")
    if not path.exists():
        path.write_text(json.dumps(asdict(fresh_run(name, target, "harl", EARLY_TRIALS))))
    ours = PeerRun(**json.loads(path.read_text()))
    winners = {"drop-in": ours.trace, "no harl": without_text(ours.trace)[0]}
    budgets = {"long": LONG_TRIALS} if long and name in LONG else {}
    for side, trials in {**budgets, "host": EARLY_TRIALS}.items():
        winners[side] = peer_run(name, target, "ansor", trials).trace
    task = task_of(name, program := subject(name), target)
    calls = {side: checked_call(task, program, side, steps) for side, steps in winners.items()}
    click.echo(json.dumps([list(calls), ours.wall_s]))
    for line in sys.stdin:
        click.echo(warmed_turn_s(calls[line.strip()]))


if __name__ == "__main__":
    main()
