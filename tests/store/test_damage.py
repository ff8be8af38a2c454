"""Work folders as they really arrive."""

import json
import random
import resource
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm.s_tir import meta_schedule as ms

import harl
from harl.core.settings import INPUT
from harl.driver.relearning import warm_model
from harl.report import findings, text
from harl.report.reading import read_run
from harl.store import log, models, stock_files
from tests.helpers import ENVIRONMENT, FIXTURES, log_entries
from tests.store.test_database import GEMM, OTHER, commit_stock, tune

DATA = (FIXTURES / "bf4e84c" / "operator" / log.FILE_NAME).read_bytes()
LINES, ENTRIES = DATA.splitlines(keepends=True), log.read(FIXTURES / "bf4e84c" / "operator")
quickly = pytest.mark.usefixtures("simulated")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)


def read(data):
    (path := Path(log.FILE_NAME)).write_bytes(data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        entries = log.read(Path())
    assert path.read_bytes() == data
    return entries, " ".join(str(each.message) for each in caught)


@given(st.integers(0, len(DATA)))
def test_any_truncation_keeps_each_whole_line_even_with_another_log_joined_on(size):
    whole = DATA[: size + 1].count(b"\n")
    entries, said = read(DATA[:size])
    assert entries == ENTRIES[:whole]
    assert (f"line {whole + 1}" in said) == (size > sum(map(len, LINES[:whole])))
    assert read(DATA[:size] + DATA)[0] == ENTRIES


@given(st.integers(0, len(LINES) - 1), st.integers(0, 200), st.binary(min_size=1, max_size=9))
def test_any_damaged_line_costs_only_itself(number, place, noise):
    spoilt = LINES[number][:place].rstrip() + b"\xff\x00" + noise.translate(None, b"\r\n") + b"\n"
    entries, said = read(b"".join([*LINES[:number], spoilt, *LINES[number + 1 :]]))
    assert [e for e in entries if e != ENTRIES[number]] == ENTRIES[:number] + ENTRIES[number + 1 :]
    assert f"line {number + 1}" in said


@settings(max_examples=150)
@given(st.data())
def test_any_value_in_any_field_gives_a_report_or_our_error(data):
    entries = list(map(json.loads, LINES))
    entry = data.draw(st.sampled_from(entries))
    entry[data.draw(st.sampled_from(sorted(entry)))] = data.draw(JSON)
    Path(log.FILE_NAME).write_text("".join(json.dumps(each) + "\n" for each in entries))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            view = read_run(".")
        except harl.HarlError:
            return
    assert findings.facts(view)[0][1] and text.terminal(view) and text.trials_csv(view)  # noqa: PT018


@pytest.mark.parametrize(
    ("size", "message"), [(40 * 2**20, "longer than"), (2**32, "the limit is")]
)
def test_a_line_or_a_log_past_its_limit_is_refused_under_a_cap_on_memory_and_time(size, message):
    def capped():
        resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))

    with Path(log.FILE_NAME).open("wb") as file:
        file.truncate(size)
    command = [sys.executable, "-m", "harl", "report", "."]
    done = subprocess.run(
        command, env=ENVIRONMENT, capture_output=True, text=True, preexec_fn=capped
    )
    assert done.returncode == 1
    assert message in done.stderr


@quickly
def test_a_folder_that_was_moved_and_is_read_only_gives_its_winner(monkeypatch):
    stored = tune(2)
    shutil.move("work", "~ elsewhere")
    stock = Path.open

    def open_read_only(path, mode="r", *more, **options):
        if "elsewhere" in str(path) and not mode.startswith("r"):
            raise OSError(30, "Read-only file system")
        return stock(path, mode, *more, **options)

    monkeypatch.setattr(Path, "open", open_read_only)
    options = {"work_dir": "./~ elsewhere", "verbose": False}
    assert harl.tune(GEMM, max_trials=0, **options).latency_s == stored.latency_s
    with pytest.raises(harl.HarlError, match="Read-only"):
        harl.tune(GEMM, max_trials=3, **options)


@quickly
@pytest.mark.parametrize(
    "instruction",
    [
        ["FromTheFuture", [], [], []],
        7,
        ["Annotate", ["b0", '"evil.ll"'], ["pragma_import_llvm"], []],
    ],
    ids=["unknown", "malformed", "code"],
)
@pytest.mark.usefixtures("stock_only")
def test_a_winner_that_cannot_be_replayed_is_passed_over(instruction):
    tune(3)
    source, lines = log_entries("work", "winner")[0]["source"], []
    for entry in map(json.loads, (path := Path("work", log.FILE_NAME)).read_text().splitlines()):
        if entry.get("id") == source:
            entry["trace"][0].append(instruction)
        lines.append(json.dumps(entry) + "\n")
    path.write_text("".join(lines))
    Path("work", stock_files.RECORDS).unlink()
    with pytest.warns(UserWarning, match="passed over.*(replay|malformed)"):
        assert len(tune(0).trials) == 3
    assert log_entries("work", "winner")[-1]["source"] != source


@quickly
@pytest.mark.parametrize(
    "change",
    [
        lambda d: b"\xef\xbb\xbf" + d,
        lambda d: d + b"\n\n",
        bytes.rstrip,
        lambda d: d.replace(b"\n", b"\r\n"),
        lambda d: b"# From the cluster.\n" + d,
    ],
    ids=["bom", "blank last line", "no final newline", "crlf", "comment"],
)
@pytest.mark.usefixtures("stock_only")
def test_a_stock_database_that_stock_tvm_would_lose_loads_whole(change):
    commit_stock(GEMM, 1e-3)
    for path in Path("work").glob("database*"):
        path.write_bytes(change(path.read_bytes()))
    tune(1)
    assert len(log_entries("work", "stock")) == 2
    assert len(ms.database.JSONDatabase(work_dir="work")) >= 3


def test_stock_records_that_were_appended_without_a_newline_are_all_read(recwarn):
    commit_stock(GEMM, 1e-3)
    commit_stock("gemm:8x8x8", 1e-3)
    for path in Path("work").glob("database*"):
        path.write_text(path.read_text().replace("\n", ""))
    assert [len(task.history.trials) for task in read_run("work").tasks] == [2, 2]
    assert not [each for each in recwarn if "can't be read" in str(each.message)]


DAMAGE = {
    "torn": lambda data: data[:-40],
    "torn further line": lambda data: data + b'["1234", "ab',
    "empty": lambda _: b"",
    "missing": None,
    "zeros": lambda data: bytes(len(data)),
    "garbage": lambda _: random.Random(0).randbytes(2000),
    "other JSON": lambda _: b'{"a": 1}\n[1, 2]\n["1", "AAAAAAAAAABbXQ=="]\nnull\n',
    "first line lost": lambda data: data.partition(b"\n")[2],
    "line before": lambda data: b"oops\n" + data,
}


def spoil(name, damage):
    data = (path := Path("work", name)).read_bytes()
    path.write_bytes(damage(data)) if damage else path.unlink()


def database_files():
    return [Path("work", each).read_text() for each in (stock_files.WORKLOADS, stock_files.RECORDS)]


@quickly
@pytest.mark.usefixtures("stock_only")
@pytest.mark.filterwarnings("ignore:.*written again")
def test_the_database_files_are_written_again_after_any_damage():
    commit_stock(OTHER, 1e-3)
    tune(3)
    whole = database_files()
    for names in ([stock_files.WORKLOADS], [stock_files.RECORDS], list(Path("work").glob("data*"))):
        for kind, damage in DAMAGE.items():
            for name in names:
                spoil(Path(name).name, damage)
            assert (len(tune(3).trials), database_files()) == (3, whole), (names, kind)
    assert len(log_entries("work", "stock")) == 2


@quickly
@pytest.mark.usefixtures("stock_only")
@pytest.mark.filterwarnings("ignore:.*written again")
@pytest.mark.parametrize("kind", ["torn", "missing", "garbage", "first line lost", "line before"])
def test_new_stock_records_outlast_damage_to_the_file_of_workloads(kind):
    tune(1, OTHER), tune(1)
    commit_stock(OTHER, 1e-3, count=1), commit_stock(GEMM, 1e-3, count=1)
    spoil(stock_files.WORKLOADS, DAMAGE[kind])
    tune(1)
    workloads = [each["id"] for each in log_entries("work", "workload")]
    assert [each["workload"] for each in log_entries("work", "stock")] == workloads
    assert stock_files.RECORDS not in [each["file"] for each in log_entries("work", "unreadable")]


@quickly
def test_a_long_damaged_line_does_not_become_one_that_the_log_refuses(override):
    tune(1)
    override(INPUT, line_characters=2**17)
    spoil(stock_files.RECORDS, lambda _: b"\xff" * 2**16)
    with pytest.warns(UserWarning, match="line 1"):
        tune(1)
    assert len(tune(1).trials) == 1


@quickly
def test_the_saved_model_is_trained_again_from_the_log():
    tune(8)
    flipped = lambda data: data[:999] + bytes(99) + data[1098:]  # noqa: E731
    for damage in (DAMAGE["torn"], DAMAGE["missing"], flipped):
        spoil(models.FILE_NAME, damage)
        assert warm_model("work", "llvm").trees
        assert len(tune(8).trials) == 8
        assert models.load("work", "llvm").trees
