"""Several runs in one report: HARL's folders, MetaSchedule's databases and Ansor's logs."""

import csv
import json
import re
from pathlib import Path

import pytest

from harl.report import overlay
from harl.report.reading import read_run
from tests.report.test_report import HOSTILE, fixture_with, tags

START = 1_700_000_000


def ansor_log(name, trials, key='["matmul", 8]'):
    task = [key, "llvm -keys=cpu -mcpu=znver3"]
    records = [
        {"i": [task, [[], []]], "r": [[latency_s or 1e10], error, 0.5, START + at_s], "v": "v0.6"}
        for latency_s, error, at_s in trials
    ]
    Path(name).write_text("# a comment\n" + "".join(json.dumps(each) + "\n" for each in records))


def test_an_ansor_log_has_its_gains_its_causes_and_its_time_without_the_pause_between_runs(command):
    day = 86_400
    ansor_log(
        "a.json", [(4e-3, 0, 0), (None, 5, 3), (2e-3, 0, 10), (3e-3, 0, day), (1e-3, 0, day + 2)]
    )
    (curve,) = overlay.curves([read_run("a.json")])
    assert curve.by_trial == [(1, 4e-3), (3, 2e-3), (5, 1e-3), (5, 1e-3)]
    assert [at_s for at_s, _ in curve.by_time] == [0, 10, 12, 12]
    words = command("report", "a.json")
    assert all(part in words for part in ("matmul, 8", "5, 1 failed", "1  wrong output", "znver3"))


def test_runs_of_every_host_are_overlaid_and_compared_with_the_first(command):
    fixture_with(lambda entry: entry)
    ansor_log("stock.json", [(8.0, 0, 0), (4.0, 0, 50), (5.0, 0, 90)])
    ansor_log("_<b>.json", [(6.0, 0, 0), (3.0, 0, 7), (2.0, 0, 9)], key=HOSTILE)
    ansor_log("failed.json", [(None, 6, 0)])
    runs = "stock.json", "_<b>.json", "failed.json", "work"
    words = command("report", *runs, "--html", "r.html", "--csv", "r.csv")
    assert re.search(r"1\.00 +trial 2, 50 s +3 +90 s +stock\.json", words)
    assert re.search(r"2\.00 +trial 2, 7 s +3 +9 s +_<b>\.json", words)
    found = tags(Path("r.html").read_text())
    titles = [attributes["alt"] for tag, attributes in found if tag == "img"]
    assert titles[:2] == ["Best latency against trials", "Best latency against time"]
    assert not {"b", "script"} & {tag for tag, _ in found}
    with Path("r.csv").open(newline="") as file:
        assert tuple(dict.fromkeys(row["source"] for row in csv.DictReader(file))) == runs


def test_a_log_is_never_written_over_and_a_damaged_line_is_named(command):
    ansor_log("a.json", [(1e-3, 0, 0)])
    Path("a.json").write_text(text := Path("a.json").read_text() + '{"i": [[')
    with pytest.warns(UserWarning, match="line 3, is damaged"):
        assert len(read_run("a.json").trials) == 1
    assert "holds trials" in command("report", "a.json", "--html", "./a.json", status=1)
    assert Path("a.json").read_text() == text
