"""The cost model and the agent that a run has trained, for another run to start from."""

import json
import os
import zipfile
import zlib
from pathlib import Path

import numpy as np

from harl.core.errors import HarlError, brief
from harl.core.files import replacing, typed_path
from harl.cost_models.features import STAGES_WIDTH, WIDTH
from harl.search_policies.engine.learners import Learners, Saved, pretrained

FILE_NAME = "model.npz"
VERSION = 4
_AGENT = "agent."
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    TypeError,
    KeyError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


def save(path: Path, saved: Saved, device: str) -> None:
    arrays = {f"{_AGENT}{name}": value for name, value in saved.agent.items()}
    with replacing(path) as draft, draft.open("wb") as file:
        trees = np.frombuffer(saved.trees, np.uint8)
        np.savez(file, version=VERSION, device=device, trees=trees, **arrays)  # type: ignore[arg-type]


def is_whole(path: Path) -> bool:
    """By the archive's own checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "version.npy" in archive.namelist() and archive.testzip() is None
    except _DAMAGE:
        return False


def load(source: object, device: str) -> Saved | None:
    """From a work folder, or a copy of its file. Nothing in it is unpickled."""
    if source is None:
        return None
    if not isinstance(source, str | os.PathLike):
        raise HarlError(f"warm_start must be a work folder or its {FILE_NAME}, not {source!r}.")
    path = typed_path(source)
    path = path / FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise HarlError(f"There is no {path} to start warm from. A run with a trial writes one.")
    try:
        with np.load(path, allow_pickle=False) as stored:
            if (version := int(stored["version"])) > VERSION:
                raise HarlError(
                    f"{path} has format version {version}, and this HARL reads up to {VERSION}. "
                    "Upgrade HARL."
                )
            if str(stored["device"]) != device:
                raise HarlError(f"{path} was trained for {stored['device']}, not for {device}.")
            agent = {n.removeprefix(_AGENT): stored[n] for n in stored if n.startswith(_AGENT)}
            saved = Saved(agent, stored["trees"].tobytes())
        saved = _widened(saved) if version < VERSION else saved
        saved = _for_plans(saved) if version == 2 else saved
        Learners(0, saved)  # It raises if the weights or the trees have the wrong shape.
    except _DAMAGE as error:
        raise HarlError(f"{path} is damaged, or is not HARL's ({brief(error)}).") from None
    return saved


def _widened(saved: Saved) -> Saved:
    """Earlier versions had fewer features. Those still come first, and the rest are ignored."""
    import xgboost  # It is slow to load.

    agent, current, trees = dict(saved.agent), pretrained(), saved.trees
    for name, weights in agent.items():
        if weights.ndim == 2:
            agent[name] = np.pad(weights, [(0, 0), (0, current[name].shape[-1] - weights.shape[1])])
    if trees:
        model = json.loads(xgboost.Booster(model_file=bytearray(trees)).save_raw("json"))
        model["learner"]["learner_model_param"]["num_feature"] = str(WIDTH)
        trees = json.dumps(model).encode()
    return Saved(agent, trees)


def _for_plans(saved: Saved) -> Saved:
    """In version 2, the later features described the kernels of other writers.

    Each split on one now goes as it did for a trace, where that feature is zero. So the trees say
    of traces what they said before, and mislead about no plan.
    """
    import xgboost

    if not saved.trees:
        return saved
    model = json.loads(xgboost.Booster(model_file=bytearray(saved.trees)).save_raw("json"))
    for tree in model["learner"]["gradient_booster"]["model"]["trees"]:
        limits = tree["split_conditions"]
        for node, (feature, left) in enumerate(
            zip(tree["split_indices"], tree["left_children"], strict=True)
        ):
            if left >= 0 and feature >= STAGES_WIDTH:
                limits[node] = 1e30 if limits[node] > 0 else -1e30
    return Saved(saved.agent, json.dumps(model).encode())
