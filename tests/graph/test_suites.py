"""A seeded slice of the public suites. `python -m benchmarks.operators` runs them whole."""

import json
import random
import subprocess
import sys

import pytest

from benchmarks.operators import onnx_nodes, opinfo
from benchmarks.operators.cases import CRASHED, RIGHT, WRONG, judged
from tests.helpers import ENVIRONMENT, ROOT


@pytest.mark.parametrize(
    ("suite", "count"), [(onnx_nodes, 30), (opinfo, 10)], ids=["onnx", "torch"]
)
def test_no_case_of_a_slice_is_wrong_and_nearly_all_are_right(suite, count):
    chance = random.Random(0)
    operators = chance.sample(suite.operators(), count)
    cases = [chance.choice(found) for each in operators if (found := suite.cases(each, 1))]
    verdicts = {case.name: judged(case) for case in cases}
    assert {name: each for name, each in verdicts.items() if each[0] in (WRONG, CRASHED)} == {}
    assert sum(verdict == RIGHT for verdict, _ in verdicts.values()) > 0.8 * len(cases)


TWO_OPERATORS = """
import gc
gc.disable()
from onnx.backend.test.case import node
from onnx.backend.test.case.node import abs, neg
node.import_recursive = lambda _: None  # Making the cases of all other operators takes seconds.
from benchmarks.operators.__main__ import main
main()
"""


@pytest.mark.slow
def test_the_command_goes_on_where_it_was_stopped(tmp_path):
    entry = {"suite": "onnx", "operator": "Neg", "why": ""}
    lines = [
        entry | {"case": "test_neg", "verdict": "refused"},
        entry | {"case": "test_neg_example", "verdict": None},
    ]
    (path := tmp_path / "results.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    command = [sys.executable, "-c", TWO_OPERATORS, "--results", path, "--only", "onnx Neg$"]
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, check=True, capture_output=True)
    assert b"| 1 | 0 | 0 | 1 | 0 | 50.0% |" in done.stdout
