import pytest

from harl import HarlError
from harl.core.limits import Limits, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("90s", 90), (" 1.5 M", 90), ("2h", 7200), ("1h 30min", 5400), (".5s", 0.5)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "-5", "5ms", "1h30", "1,5m", "1e3", "1.2.3"])
def test_an_unclear_duration_is_refused(text):
    with pytest.raises(HarlError, match="90s"):
        parse_duration(text)


@pytest.mark.parametrize(
    "limits",
    [(0, None), (float("nan"), None), ("30s", None), (True, None), (None, -1), (None, 2.5)],
)
def test_a_senseless_limit_is_refused(limits):
    with pytest.raises(HarlError, match="limit must be"):
        Limits(*limits)
