"""What `explain` says of a winner."""

import ast
import re

import pytest
import torch

from harl.report import findings
from harl.report.reading import read_run
from harl.results.explanation import Kernel, explained
from harl.search_policies.sketches.plans.schedules import space_of
from harl.targets.cpu import expanded
from harl.targets.cuda import cuda_target
from harl.targets.hardware import config_of, hardware_of
from harl.tir.operator import operator_of
from tests.helpers import this_machine, tune


def nest_in(text):
    return text.split("\n\n")[1]


@pytest.mark.parametrize(
    ("workload", "on_gpu"),
    [("conv2d:14x14x32x32", False), ("softmax:64x300", False), ("gemm:256x256x256", True)],
)
def test_each_structure_is_shown_as_python_that_stores_the_output(workload, on_gpu):
    target = cuda_target(expanded("cuda -arch=sm_86"), None) if on_gpu else this_machine()
    mod = operator_of(workload).mod
    for sketch in space_of(mod, hardware_of(target)).sketches()[:3]:
        kernel = sketch.realise(sketch.description.problem.nearest(sketch._start)).candidate
        text = explained(Kernel(workload, mod, kernel.mod, config_of(target), None))
        assert any(isinstance(each, ast.For) for each in ast.parse(nest_in(text)).body)
        assert "stored in the output" in text
        assert ("threads" if on_gpu else "lanes") in nest_in(text)
        is_winograd = any(each.startswith("winograd") for each in kernel.plan.rewrites)
        assert ("Winograd's form: applied." in text) == is_winograd


def test_a_result_its_folder_and_its_page_say_the_same(command, no_default):
    result = tune("gemm:64x48x32")
    text = result.explain()
    assert re.search(r"\d+% of its roofline, and is bound by (compute|memory)", text)
    assert nest_in(command("explain", "work")) == nest_in(text)
    command("report", "work", "--html", "page.html")
    with open("page.html") as page:  # noqa: PTH123
        assert "% of its roofline" in page.read()
    assert "--target" in command("explain", "work", "--target", "cuda", status=1)


def test_a_workload_gets_its_first_choice_and_the_reasons_for_what_it_lacks(command):
    text = command("explain", "gemm:64x48x32")
    assert re.search(r"sum \+= .*A.* \* .*B", text)
    assert "an online softmax: not applied, since no softmax" in text


def test_a_network_explains_its_slowest_kernels(shared_server):
    net = tune(lambda x: (x @ x).sort()[0], example_inputs=torch.randn(32, 32), max_trials=0)
    text = net.explain()
    assert text.count("of its roofline") == min(len(net.profile()), 3)
    assert text.startswith(net._profile[0].name)


def test_a_reports_curve_ends_at_the_final_timing(simulated):
    net = tune(lambda x: (x @ x).sort()[0] @ x, example_inputs=torch.randn(32, 32), max_trials=4)
    assert findings.gains(read_run("work"))[-1][1] == pytest.approx(net.latency_s)
