"""What users may rely on. A change here may only add."""

import dataclasses
import inspect

import harl
from harl import cli
from harl.core.trial import Trial
from harl.results.network import TunedNetwork
from harl.results.operator import Result
from harl.runtime.network import Network
from harl.torch_backend.options import OPTIONS

SHARED = "time_limit_s max_trials work_dir seed rpc"
ARGUMENTS = {
    "tune": f"workload target * {SHARED} inputs verbose max_workers warm_start objectives "
    "max_workspace_bytes ranges cache search example_inputs",
    "jit": "function options",
    "tune_network": f"model example_inputs target * {SHARED} verbose max_workers warm_start "
    "check_inputs tolerance dynamic_shapes ranges cache search",
    "relax_pipeline": "target * time_limit_s max_trials work_dir params seed rpc verbose "
    "max_workers warm_start tolerance cache total_trials max_trials_per_task",
    "load": "path * threads",
    "Rpc": "host port keys",
    "SearchOptions": "* walks edits stop_by_advantage learned_rate",
}
CLASSES = ["HarlBuilder", "HarlError", "HarlRunner", "HarlSearch", "HarlSpace", "HarlTaskScheduler"]
DEVICE = "--target --rpc --key"
FLAGS = {
    "tune": f"workload {DEVICE} --time --max-trials --work-dir --seed --max-workers --warm-start "
    "--objectives --max-workspace --shape --range --tolerance --export "
    "--standalone --fallback --cache --compare --json",
    "report": "runs --html --csv",
    "doctor": DEVICE,
    "cache": "",
    "explain": "subject --target --shape --range",
    "serve": "arguments",
}


def spelt(function):
    words = []
    for parameter in inspect.signature(function).parameters.values():
        words += ["*"] * (parameter.kind is parameter.KEYWORD_ONLY and "*" not in words)
        words.append(parameter.name)
    return " ".join(words)


def members(kind):
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return " ".join(sorted({name for name in [*dir(kind), *fields] if not name.startswith("_")}))


def test_the_names_and_their_arguments():
    assert sorted(harl.__all__) == sorted([*CLASSES, *ARGUMENTS])
    assert {name: spelt(getattr(harl, name)) for name in ARGUMENTS} == ARGUMENTS


def test_what_they_return():
    assert members(Result) == (
        "as_torch_op build database explain export latency_s pareto schedule target threads trials "
        "work_dir"
    )
    assert members(Trial) == "device error finished_at_s latency_s traffic_bytes workspace_bytes"
    assert members(Network) == "inputs outputs ranges"
    assert members(TunedNetwork) == "as_torch_op explain export inputs outputs profile ranges"


def test_the_flags_and_the_backends_options():
    commands = cli.main.commands.items()
    assert {name: " ".join(p.opts[0] for p in each.params) for name, each in commands} == FLAGS
    assert (
        " ".join(OPTIONS)
        == "time_limit_s max_trials work_dir target seed verbose max_workers warm_start tolerance "
        "cache freeze"
    )
