"""Networks through Relay, under an old TVM: `python -m benchmarks.drop_in.relay_networks`."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import tvm
from tvm import auto_scheduler, relay
from tvm.contrib import graph_executor
from tvm.relay import testing

import harl
from benchmarks.drop_in.ansor_kernels import this_cpu
from benchmarks.drop_in.ansor_model import SurvivingModel
from benchmarks.peers import FOLDER, ROOT, machine_name
from benchmarks.resuming import race_folder
from benchmarks.turns import ROUNDS, in_turn, paired, table

TRIALS_A_TASK = 16
Network = tuple[tvm.IRModule, dict[str, Any]]


def _resnet18() -> Network:
    shape = 224, 224, 3
    mod, params = testing.resnet.get_workload(num_layers=18, layout="NHWC", image_shape=shape)
    return mod, params


def _bert(layers: int = 2, length: int = 128, width: int = 768, heads: int = 12) -> Network:
    """BERT-base's encoder layers."""
    rng, nn = np.random.default_rng(0), relay.nn

    def weight(*shape: int) -> relay.Expr:
        return relay.const(rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5)

    def dense(x: relay.Expr, inputs: int, outputs: int) -> relay.Expr:
        return nn.dense(x, weight(outputs, inputs)) + weight(outputs)

    def by_head(x: relay.Expr, *order: int) -> relay.Expr:
        return relay.transpose(relay.reshape(dense(x, width, width), (length, heads, -1)), order)

    def normed(x: relay.Expr) -> relay.Expr:
        return nn.layer_norm(x, weight(width) + relay.const(1.0), weight(width))

    x = data = relay.var("data", shape=(length, width))
    for _ in range(layers):
        scores = nn.batch_matmul(by_head(x, 1, 0, 2), by_head(x, 1, 0, 2))
        scores = nn.softmax(scores * relay.const((heads / width) ** 0.5))
        mixed = relay.transpose(nn.batch_matmul(scores, by_head(x, 1, 2, 0)), (1, 0, 2))
        x = normed(x + dense(relay.reshape(mixed, (length, width)), width, width))
        y = dense(x, width, 4 * width)
        y = y * (relay.erf(y * relay.const(0.5**0.5)) + relay.const(1.0)) * relay.const(0.5)
        x = normed(x + dense(y, 4 * width, width))
    return tvm.IRModule.from_expr(relay.Function([data], x)), {}


NETWORKS = {"resnet18": _resnet18, "bert2": _bert}
NO_REWRITE = "bert2", "ansor"
"""With the layout rewrite, Ansor's own states for `dense` don't build."""


def _target() -> tvm.target.Target:
    return tvm.target.Target(f"llvm -mcpu={this_cpu()['mcpu']}")


def _tune(name: str, side: str, log: Path) -> None:
    """Each task gets one round. The log keeps only each task's best record."""
    began, (mod, params) = time.monotonic(), NETWORKS[name]()
    tasks, weights = auto_scheduler.extract_tasks(mod["main"], params, _target())
    if (name, side) == NO_REWRITE:
        plain = {"target": _target(), "layout_rewrite_option": 0}
        tasks = [auto_scheduler.SearchTask(workload_key=x.workload_key, **plain) for x in tasks]
    (whole := log.with_suffix(".draft")).unlink(missing_ok=True)
    options = auto_scheduler.TuningOptions(
        TRIALS_A_TASK * len(tasks),
        num_measures_per_round=TRIALS_A_TASK,
        measure_callbacks=[auto_scheduler.RecordToFile(str(whole))],
    )
    if side == "harl":
        policy = harl.HarlPolicy.for_tasks(tasks, seed=1)
    else:  # As the scheduler's default does.
        model = SurvivingModel(num_warmup_sample=TRIALS_A_TASK * len(tasks))
        policy = [auto_scheduler.SketchPolicy(task, model) for task in tasks]
    auto_scheduler.TaskScheduler(tasks, weights, callbacks=[]).tune(options, search_policy=policy)
    auto_scheduler.measure_record.distill_record_file(str(whole), str(log))
    whole.unlink()
    facts = {"tasks": len(tasks), "wall_s": round(time.monotonic() - began)}
    log.write_text(f"# {json.dumps(facts)}\n{log.read_text()}")


def _call(name: str, side: str, log: Path | None) -> Callable[[], Any]:
    """With no log, it has Relay's own schedules."""
    mod, params = NETWORKS[name]()
    context = tvm.transform.PassContext(
        opt_level=3,
        config={"relay.backend.use_auto_scheduler": log is not None},
        disabled_pass=["AutoSchedulerLayoutRewrite"] * ((name, side) == NO_REWRITE),
    )
    with auto_scheduler.ApplyHistoryBest(str(log) if log else []), context:
        library = relay.build(mod, _target(), params=params)
    network = graph_executor.GraphModule(library["default"](tvm.cpu()))
    shape = network.get_input("data").shape
    network.set_input("data", np.random.default_rng(1).standard_normal(shape, np.float32))

    def call() -> Any:
        network.run()
        return network.get_output(0)

    return call


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(NETWORKS)))
@click.option("--folder", type=Path, help="Where results are kept. Name it again to continue.")
@click.option("--tune", nargs=2, hidden=True)
def main(names: tuple[str, ...], folder: Path | None, tune: tuple[str, str] | None) -> None:
    """Give each policy 16 trials a task. Ansor runs once for a CPU, and its log is stored."""
    if tune:
        return _tune(names[0], tune[0], Path(tune[1]))
    folder, machine, rows = race_folder(folder).absolute(), machine_name(this_cpu()), []
    for name in names or NETWORKS:
        logs = {"harl": folder / f"{name}.json", "ansor": FOLDER / f"{machine}-{name}.json"}
        for side, log in logs.items():
            if not log.exists():
                command = [sys.executable, "-m", __spec__.name, name, "--tune", side, str(log)]
                subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
        calls = {side: _call(name, side, log) for side, log in logs.items()}
        expected = _call(name, "relay", None)().numpy()
        for side, call in calls.items():
            floor = 1e-3 * expected.std()
            np.testing.assert_allclose(call().numpy(), expected, 1e-3, floor, err_msg=side)
        seconds = in_turn(calls, ROUNDS)
        ours, theirs = (json.loads(x.read_text().splitlines()[0][1:]) for x in logs.values())
        latency = f"{1e3 * np.median(seconds['harl']):.1f} ms"
        rows.append([name, str(ours["tasks"]), f"{ours['wall_s']} s", f"{theirs['wall_s']} s"])
        rows[-1] += [latency, f"{paired(seconds['ansor'], seconds['harl']):.2f}"]
        click.echo(" ".join(rows[-1]), err=True)
    header = ["", "Tasks", "`HarlPolicy`'s time", "Ansor's", "Latency", "Speed over Ansor's"]
    return click.echo(f"{machine}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
