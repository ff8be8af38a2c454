import pytest
import torch
from click.testing import CliRunner

from benchmarks import heats
from benchmarks.kernelbench import __main__ as command
from benchmarks.kernelbench.heat import ENGINES
from benchmarks.kernelbench.problems import load, problem_files

PROBLEM = """
import torch

class Model(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__(torch.nn.Linear(4, width), torch.nn.Dropout(0.5))

def get_inputs():
    return [torch.randn(2, 4)]

def get_init_inputs():
    return [3]
"""


@pytest.fixture
def clone(tmp_path):
    (level := tmp_path / "KernelBench" / "level2").mkdir(parents=True)
    for number in (12, 6, 7):
        (level / f"{number}_Linear.py").write_text(PROBLEM)
    return tmp_path


def test_a_problem_is_the_same_at_each_load_and_in_onnx_runtime(clone):
    (model, inputs), again = (load(problem_files(clone)[6]) for _ in range(2))
    with torch.no_grad():
        heats.check("ONNX Runtime", ENGINES["ONNX Runtime"](*again)(), model(*inputs))


@pytest.mark.parametrize(("numbers", "raced"), [([], ["6", "12"]), (["7"], ["7"])])
def test_the_multiples_of_six_are_raced_unless_others_are_named(clone, monkeypatch, numbers, raced):
    times = {"HARL": [1.0], "Eager": [4.0], "Inductor": [3.0], "ONNX Runtime": [2.0]}
    result = {"seconds": times, "ready_s": 1, "trials": 0, "kernels": []}
    monkeypatch.setattr(heats, "heat_result", lambda *_, seconds, path: result)
    monkeypatch.setattr(command, "this_cpu", lambda: {"mcpu": "generic", "num-cores": 1})
    done = CliRunner().invoke(command.main, [str(clone), *numbers, "--folder", str(clone / "race")])
    rows = [line for line in done.stdout.splitlines() if "_Linear | 2.00 |" in line]
    assert [row[2:].partition("_")[0] for row in rows] == raced


def test_a_wrong_folder_or_number_is_refused(clone):
    assert "No problem 9" in CliRunner().invoke(command.main, [str(clone), "9"]).output
    assert (
        "root of a clone" in CliRunner().invoke(command.main, [str(clone / "KernelBench")]).output
    )
