import contextlib

import pytest

from benchmarks.rack import Rack


@pytest.fixture
def rack(workers, shared_workers):
    with contextlib.closing(Rack(workers)) as started:
        yield started
