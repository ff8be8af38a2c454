import gzip
import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.learning import ablations
from benchmarks.learning.__main__ import main
from benchmarks.learning.means import mean_cell
from benchmarks.learning.subjects import Subject
from benchmarks.learning.tables.__main__ import median, trials_of
from benchmarks.learning.tables.host import Table

PROGRAM = """
from tvm import te

def tensors():
    x = te.placeholder((64, 96))
    return [x, te.compute((64, 94), lambda i, j: x[i, j] + x[i, j + 2])]
"""


@pytest.mark.usefixtures("shared_server")
def test_the_last_word_is_the_ratio_for_a_users_file(monkeypatch):
    Path("blur.py").write_text(PROGRAM)
    timed = Subject.latencies_s

    def off_takes_twice_as_long(subject, traces):
        assert min(timed(subject, traces)) > 0
        return [1.0, 2.0]

    monkeypatch.setattr("benchmarks.learning.subjects.Subject.latencies_s", off_takes_twice_as_long)
    done = CliRunner().invoke(main, ["blur.py", "--seeds=1", "--trials=2"], catch_exceptions=False)
    assert float(done.stdout.split()[-1]) == 2


def test_a_file_that_is_missing_or_defines_no_tensors_is_refused():
    Path("empty.py").touch()
    assert "must define tensors()" in CliRunner().invoke(main, ["empty.py"]).output
    assert "no file absent.py" in CliRunner().invoke(main, ["absent.py"]).output


def test_a_mean_has_the_standard_error_of_its_seeds():
    assert mean_cell([[0.1, -0.1], [math.log(4) + 0.1, math.log(4) - 0.1]]) == "2.000 ± 0.141"


def test_the_engine_learns_a_table_from_all_of_its_knobs():
    """Only the last two of seven knobs matter, and one kernel in 144 is within 5% of the best."""
    knobs = dict.fromkeys("abcde", (0, 1)) | dict.fromkeys("xy", tuple(range(1, 13)))
    cache = {}
    for row in itertools.product(*knobs.values()):
        time = "RuntimeFailedConfig" if row[-1] == 12 else 1 + abs(row[-2] - 9) + abs(row[-1] - 4)
        if row[0] <= row[1]:
            cache[str(row)] = dict(zip(knobs, row, strict=True), time=time)
    stored = {"tune_params_keys": list(knobs), "tune_params": knobs, "cache": cache}
    (path := Path("table.json.gz")).write_bytes(gzip.compress(json.dumps(stored).encode()))
    assert median([trials_of(Table(path), seed) for seed in range(5)]) < 50


@pytest.mark.usefixtures("simulated")
@pytest.mark.slow
def test_the_papers_experiment_has_a_row_and_a_curve_for_each_variant(monkeypatch):
    Path("blur.py").write_text(PROGRAM)
    monkeypatch.setattr(Subject, "latencies_s", lambda _, traces: [2.0] + [1.0] * len(traces[1:]))
    monkeypatch.setattr(ablations, "LONGER", 2)
    arguments = ["blur.py", "--seeds=1", "--trials=8", "--picture=plot.svg", "--folder=kept"]
    done = CliRunner().invoke(ablations.main, arguments, catch_exceptions=False)
    for name in ablations.VARIANTS:
        assert f"| {name} | 2.000 | 2.000 | 1.000 |" in done.stdout
        assert name in Path("plot.svg").read_text()


def test_the_trials_to_reach_a_gain_lie_between_two_checkpoints():
    gains = np.array([0.1, 0.3, 0.2])
    found = [ablations.trials_to_reach([8, 32, 64], gains, each) for each in (0.0, 0.2, 0.4)]
    assert found == pytest.approx([8, 16, math.inf])
