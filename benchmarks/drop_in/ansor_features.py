"""Ansor's features, from a build of TVM that checks the bounds of C++'s vectors.

For some counts of operations, a rounding makes Ansor read past a vector's end. An ordinary build
then drops that state. A checked build aborts, so here a child process extracts the features.
"""

import contextlib
import multiprocessing
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm.auto_scheduler import SearchTask, feature
from tvm.auto_scheduler.cost_model import xgb_model


def survive_aborts() -> None:
    xgb_model.get_per_store_features_from_states = _features


def _features(states: Sequence[Any], task: SearchTask) -> np.ndarray:
    """Zeros are what Ansor's model takes for a state that it must drop."""
    found = _until_abort([states := list(states)], task)
    while len(found) < len(states):
        found += _until_abort([[each] for each in states[len(found) :]], task)
        found += [np.zeros((1, feature.DEFAULT_FEATURE_VEC_LEN))] * (len(found) < len(states))
    return np.fromiter(found, object)


def _until_abort(batches: list[list[Any]], task: SearchTask) -> list[np.ndarray]:
    def extract() -> None:
        for batch in filter(None, batches):
            rows = feature.get_per_store_features_from_states(batch, task)
            sender.send([np.asarray(each, float) for each in rows])

    receiver, sender = multiprocessing.Pipe(duplex=False)
    (child := multiprocessing.get_context("fork").Process(target=extract)).start()
    sender.close()
    found: list[np.ndarray] = []
    with receiver, contextlib.suppress(EOFError):
        while True:
            found += receiver.recv()
    child.join()
    return found
