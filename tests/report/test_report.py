import csv
import html.parser
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import harl
from harl.report.reading import read_run
from tests.helpers import ENVIRONMENT, FIXTURES, log_entries, sabotage
from tests.measure import bad_kernels

HOSTILE = '=1+1</pre><script>alert("$x^$")</script>\x1b[2J'


@pytest.fixture
def report(command):
    def run():
        words = command("report", "work", "--html", "r.html", "--csv", "r.csv")
        with Path("r.csv").open(newline="") as file:
            return words, Path("r.html").read_text(), list(csv.DictReader(file))

    return run


def tags(page):
    found, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


def fixture_with(change):
    Path("work").mkdir()
    entries = [json.loads(line) for line in (FIXTURES / "trials_v1.jsonl").read_text().splitlines()]
    Path("work/trials.jsonl").write_text(
        "".join(json.dumps(e) + "\n" for e in map(change, entries) if e)
    )


@pytest.mark.usefixtures("stock_only")
def test_a_run_is_reported_in_words_on_a_page_and_as_a_table_and_so_is_its_stock_form(
    report, monkeypatch
):
    sabotage(
        monkeypatch, [bad_kernels.wrong(), bad_kernels.crashing(), bad_kernels.one_term_short()]
    )
    harl.tune(bad_kernels.WORKLOAD, max_trials=8, seed=0, work_dir="work", verbose=False)
    words, page, rows = report()
    for part in (
        "output checked",
        "the default schedule",
        "8, 3 failed",
        "2  wrong output",
        "final re-measurement",
    ):
        assert part in words
    for part in (
        "against time",
        "each sketch",
        "Predicted against",
        "against workspace",
        "T.sblock",
    ):
        assert part in page
    assert all(a["src"].startswith("data:") for tag, a in tags(page) if "src" in a or "href" in a)
    assert [float(r["latency_s"] or 0) for r in rows] == [
        e["latency_s"] or 0 for e in log_entries("work", "trial")
    ]

    Path("work/trials.jsonl").unlink()
    words, page, rows = report()
    assert "as stock TVM timed it" in words
    assert len(rows) >= 5
    assert "T.sblock" in page


def test_a_network_lists_its_subgraphs(report, simulated):
    layers = torch.nn.Conv2d(4, 16, 1), torch.nn.MaxPool2d(2)
    harl.tune_network(
        torch.nn.Sequential(*layers).eval(),
        torch.ones(1, 4, 8, 8),
        max_trials=3,
        work_dir="work",
        verbose=False,
    )
    words, page, rows = report()
    assert "end to end" in words
    assert "max_pool2d" in words
    assert "Trials of each subgraph" in page
    assert len(rows) == 3
    assert "roofline" in words
    assert "Kernels, timed inside the network" in page


@pytest.mark.filterwarnings("ignore:.*holds no trial")
def test_a_reused_folder_shows_its_last_network_and_a_parent_shows_each_graph(
    command, tune, simulated
):
    tune(torch.nn.Linear(8, 16).eval(), torch.ones(4, 8), max_trials=1, work_dir="graphs/one")
    tune(torch.nn.Softmax(1).eval(), torch.ones(4, 64), work_dir="graphs/one")
    words = command("report", "graphs/one")
    assert re.search(r"Softmax: .* end to end.*unused.*linear", words, re.DOTALL)
    assert re.search(r"untimed.*softmax", words)
    assert command("report", "graphs") == words


def test_names_and_errors_stay_text(report):
    def spoil(entry):
        if entry["kind"] == "trial":
            failed = {"latency_s": None, "error": HOSTILE} if entry["id"].endswith("0") else {}
            return entry | {"sketch": HOSTILE, "device": HOSTILE} | failed
        return entry | {"name": HOSTILE, "stopped": HOSTILE}

    fixture_with(spoil)
    words, page, rows = report()
    assert "\x1b" not in words
    assert "script" not in [tag for tag, _ in tags(page)]
    assert "&lt;script&gt;" in page
    assert all(
        row[key].startswith("'=") for row in rows for key in ("workload", "sketch", "device")
    )


def test_a_folder_of_failures_or_of_a_running_run_gets_an_honest_report(report):
    failed = {"latency_s": None, "error": "build: no"}
    fixture_with(lambda e: None if e["kind"] in ("winner", "end") else e | failed)
    words, page, _ = report()
    assert "every trial failed" in words
    assert "under way" in words
    assert "winning" not in page


def test_the_agents_curves_are_drawn(report):
    fixture_with(lambda entry: entry)
    with Path("work/trials.jsonl").open("a") as file:
        file.writelines(
            json.dumps({"version": 1, "kind": "agent", "kl": i / 9}) + "\n" for i in range(3)
        )
    assert "The agent&#x27;s learning" in report()[1]


def test_a_missing_or_empty_folder_is_one_message_and_no_tvm_is_loaded_for_words():
    for folder, message in (("nowhere", "no folder"), (".", "holds no trial")):
        with pytest.raises(harl.HarlError, match=message):
            read_run(folder)
    shutil.copy(FIXTURES / "trials_v1.jsonl", "trials.jsonl")
    code = "import sys; sys.modules['tvm'] = None; from harl.cli import main; main(['report', '.'])"
    assert b"winner" in subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT)


@pytest.mark.parametrize("workload", ["gemm:8x16x8", "depthwise_conv2d:6x6x16", "layer_norm:4x32"])
def test_compare_times_the_winner_beside_a_library(workload, command, simulated):
    printed = command("tune", workload, "--max-trials", "1", "--compare", "--json")
    assert json.loads(printed)["library"]["speed_over_it"] > 0
