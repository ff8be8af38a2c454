import json

import pytest
import torch
from click import ClickException

from benchmarks import heats, peers
from benchmarks.programs import metaschedule, spellings, stencils
from benchmarks.programs.heat import HALIDE
from benchmarks.programs.program import shape_of
from benchmarks.programs.report import report
from benchmarks.programs.suite import FAMILIES, PROGRAMS, chosen, program
from benchmarks.resuming import result_path

TARGET = {"kind": "llvm", "mcpu": "generic", "num-cores": 1}


def test_each_program_has_its_own_name_and_its_own_result_file(tmp_path):
    names = [name for family in FAMILIES.values() for name in family]
    assert len({result_path(tmp_path, name, 30.0) for name in names}) == len(names)


def test_the_held_out_programs_run_only_when_they_are_named():
    assert {*PROGRAMS} - {*chosen([])} == {*FAMILIES["held_out"]}
    assert chosen(["max_plus", "held_out"]).count("max_plus") == 1


def test_a_ratio_is_over_the_fastest_peer_and_a_mean_says_how_many_it_covers():
    def timed(**sides):
        return {"seconds": {side: [s] for side, s in sides.items()}, "trials": 1, "sketch": "tiled"}

    lines = report(
        {
            "blur": timed(HARL=1, Eager=9, Inductor=2, Mullapudi2016=3, Adams2019=4),
            "heat": timed(HARL=1, Eager=8, Inductor=9, MetaSchedule=5),
            "iir": {"failure": "Refused"},
        }
    ).splitlines()
    assert lines[2].startswith("| blur | 2.00 | 3.00 |  |")
    assert lines[2].endswith("| tiled |")
    means = (
        "4.00 (least 2.00, 2 of {0}) | 3.00 (least 3.00, 1 of {0}) | 5.00 (least 5.00, 1 of {0})"
    )
    assert f"| stencils | {means.format(2)} |" in lines
    assert f"| All | {means.format(3)} |" in lines


def test_a_failed_heat_is_reported_and_not_stored(tmp_path):
    path = tmp_path / "result.json"
    result = heats.heat_result("no_such_module", seconds=0, path=path)
    assert not path.exists()
    with pytest.raises(ClickException, match="leave out blur"):
        heats.report_failures({"blur": result})
    path.write_text('{"trials": 3}')
    assert heats.heat_result("no_such_module", seconds=0, path=path) == {"trials": 3}


@pytest.mark.parametrize(("wrong", "right"), [(1.01, 1.0), (float("nan"), 1.0), (10_001, 10_000)])
def test_a_wrong_output_is_caught(wrong, right):
    with pytest.raises(AssertionError, match="output of Halide"):
        heats.check("Halide", torch.tensor([wrong]), torch.tensor([right]))


def test_metaschedule_runs_once_for_a_budget_and_its_failure_is_stored_too(tmp_path, monkeypatch):
    budgets = []

    def run_here(module, name, target, seconds):
        budgets.append(float(seconds))
        metaschedule.main.callback(name, target, float(seconds), tmp_path / "winner.json")
        return peers.PeerRun(1.0, **json.loads((tmp_path / "winner.json").read_text()))

    monkeypatch.setattr(peers, "FOLDER", tmp_path)
    monkeypatch.setattr(metaschedule, "timed_run", run_here)
    runs = [metaschedule.metaschedule_run("iir", TARGET, seconds) for seconds in (3, 3, 2)]
    assert budgets == [30, 20]
    assert runs[0] == runs[1]
    assert runs[1].failure


@pytest.mark.parametrize("name", spellings.OUR_NAMES)
def test_our_name_has_the_shapes_of_tvms_operator(name):
    def shapes(subject):
        return [[size for size in shape_of(each) if size > 1] for each in subject.definition]

    assert shapes(spellings.named(name)) == shapes(program(name))


@pytest.mark.parametrize("scheduler", HALIDE)
def test_halide_computes_the_same_pipeline(scheduler, monkeypatch):
    pytest.importorskip("halide")
    from benchmarks.programs.halide_peer import PIPELINES, halide_call

    assert {*PIPELINES} == {*stencils.PROGRAMS}
    monkeypatch.setattr(stencils, "IMAGE", (40, 70))
    monkeypatch.setenv("HL_NUM_THREADS", "1")
    subject = program("unsharp")
    output = torch.zeros(36, 66)
    halide_call("unsharp", scheduler, 1, *subject.inputs, output)()
    heats.check(scheduler, output, subject.expected())
