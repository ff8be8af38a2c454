import contextlib
import json

import pytest

from harl import HarlError
from harl.store import log
from harl.store.entries import DefaultEntry, EndEntry


@pytest.fixture
def path(tmp_path):
    with contextlib.closing(log.Log(tmp_path)) as opened:
        for number in "012":
            opened.append(EndEntry(stopped=number))
    return tmp_path / log.FILE_NAME


def numbers(path):
    return "".join(entry.stopped for entry in log.read(path.parent))


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\n \n"),
        lambda data: data.rstrip(),
        lambda data: data + data,
        lambda data: data.rstrip() + b"\xef\xbb\xbf" + data,
    ],
)
def test_a_log_that_was_saved_another_way_loads_whole(path, change, recwarn):
    path.write_bytes(change(path.read_bytes()))
    assert (numbers(path), recwarn.list) == ("012", [])


def test_a_torn_line_is_reported_and_kept_and_takes_no_later_line_with_it(path):
    path.write_bytes(torn := path.read_bytes()[:-9])
    with (
        pytest.warns(UserWarning, match="line 3"),
        contextlib.closing(log.Log(path.parent)) as opened,
    ):
        opened.append(EndEntry(stopped="3"))
    with pytest.warns(UserWarning, match="line 3"):
        assert numbers(path) == "013"
    assert path.read_bytes().startswith(torn)


def test_a_newer_version_is_refused_and_left_alone(path):
    path.write_text(text := json.dumps({"version": log.VERSION + 1, "kind": "trial"}))
    with pytest.raises(HarlError, match="Upgrade HARL"):
        log.Log(path.parent)
    assert path.read_text() == text


def test_a_second_run_in_the_folder_is_refused(path):
    with contextlib.closing(log.Log(path.parent)), pytest.raises(HarlError, match="Another run"):
        log.Log(path.parent)


def test_a_long_run_holds_each_step_of_its_traces_once(tmp_path):
    traces = [[[["Annotate", ["b0", value], ["key"], []]], []] for value in (1, 1, True)]
    text = json.dumps(traces)
    with contextlib.closing(log.Log(tmp_path)) as opened:
        for trace in traces:
            opened.append(DefaultEntry(id="", task="", trace=trace, latency_s=1))
    assert traces[0][0][0] is traces[1][0][0]
    assert json.dumps(traces) == text
