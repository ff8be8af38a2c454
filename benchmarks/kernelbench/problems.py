"""Finding and loading a problem. Loading one runs its file."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch


def problem_files(clone: Path) -> dict[int, Path]:
    """The level's files, in the order of their numbers."""
    paths = (clone / "KernelBench" / "level2").glob("[0-9]*_*.py")
    return dict(sorted((int(path.name.partition("_")[0]), path) for path in paths))


def load(path: Path) -> tuple[torch.nn.Module, tuple[Any, ...]]:
    """The model in eval mode and its inputs, which are the same in any process."""
    spec = importlib.util.spec_from_file_location("kernelbench_problem", path)
    assert spec is not None
    assert spec.loader is not None
    # Dynamo looks a model's module up by its name.
    problem = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(problem)
    torch.manual_seed(0)
    return problem.Model(*problem.get_init_inputs()).eval(), tuple(problem.get_inputs())
