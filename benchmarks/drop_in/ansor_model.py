"""Ansor's cost model, made to survive a fault in its features.

For some counts of operations, a rounding makes Ansor read past a vector's end. A build that checks
bounds aborts. Another drops that state, and samples for ever where all states of a task are such.
Here a child process extracts the features, and such a task's states are scored at random, as all
states are until the model has been trained.
"""

import contextlib
import multiprocessing
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
from tvm.auto_scheduler import MeasureInput, MeasureResult, SearchTask, XGBModel, feature
from tvm.auto_scheduler.cost_model import xgb_model

_HOPELESS = 16
"""If so many states of a task have no features before one has, none is expected to."""


class _NoFeaturesError(Exception):
    pass


class SurvivingModel(XGBModel):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._featureless = set[str]()

    def predict(self, task: SearchTask, states: Sequence[Any]) -> np.ndarray:
        if task.workload_key not in self._featureless:
            patch = mock.patch.object(xgb_model, "get_per_store_features_from_states", _features)
            with contextlib.suppress(_NoFeaturesError), patch:
                return np.asarray(super().predict(task, states))
        self._featureless.add(task.workload_key)
        return np.random.default_rng().random(len(states))

    def update(self, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        if len(inputs) and inputs[0].task.workload_key not in self._featureless:
            super().update(inputs, results)


def _features(states: Sequence[Any], task: SearchTask) -> np.ndarray:
    """Zeros are what Ansor's model takes for a state that it must drop."""
    found = _until_abort([states := list(states)], task)
    while len(found) < len(states):
        found += _until_abort([[each] for each in states[len(found) :]], task)
        found += [np.zeros((1, feature.DEFAULT_FEATURE_VEC_LEN))] * (len(found) < len(states))
        if len(found) >= _HOPELESS and not any(each.any() for each in found):
            raise _NoFeaturesError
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
