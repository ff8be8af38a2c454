"""The core suite and a member of each family of programs, under either TVM."""

import importlib
import sys

import torch
import tvm

from benchmarks.suites import SUITES
from harl.core.installed_tvm import Host, installed_host

if installed_host() is Host.ANSOR:  # The programs are written with the new TVM's names.
    _WORKLOADS = "meta_schedule.testing.te_workload"
    sys.modules[f"tvm.s_tir.{_WORKLOADS}"] = importlib.import_module(f"tvm.{_WORKLOADS}")
    tvm.tirx = tvm.tir

from benchmarks.programs.program import Program, dense
from benchmarks.programs.suite import PROGRAMS, program
from harl.workloads.libraries import library_calls
from harl.workloads.names import parse

MEMBERS = "C1D", "blur", "two_products", "distances", "embedding_bag", "rms_rope"
SCAN = "cumulative_sum"
"""Ansor's DAG can hold no scan."""
SUBJECTS = {
    Host.ANSOR: (*SUITES["core"], *MEMBERS),
    Host.META_SCHEDULE: (*SUITES["core"], *MEMBERS, SCAN),
}


def subject(name: str) -> Program:
    """With the same inputs in any process."""
    if name in PROGRAMS:
        return program(name)
    torch.manual_seed(0)
    named = parse(name)
    return dense(named.tensors(), lambda *x: torch.as_tensor(library_calls(named, x)["torch"]()))
