"""HARL's model in a file of the user's, which is read and kept up to date as Ansor's own is."""

import os
import warnings

from tvm import auto_scheduler

from harl.core.files import typed_path, warning_of_failure
from harl.search_policies.engine.learners import Learners, Saved
from harl.store import models


class ModelFile:
    """A file that holds anything else, such as Ansor's model, is neither used nor replaced."""

    def __init__(self, name: str | os.PathLike[str], task: auto_scheduler.SearchTask) -> None:
        self.path, self._device = typed_path(name), "cuda" if "gpu" in task.target.keys else "llvm"
        is_new = not self.path.exists() or not self.path.stat().st_size
        self._is_ours = is_new or models.is_whole(self.path)
        self.saved: Saved | None = None
        if not self._is_ours:
            warnings.warn(
                f"{self.path} is not a model of HARL's, so it is neither used nor replaced. To "
                "keep what HARL learns, name a new file.",
                stacklevel=2,
            )
        elif not is_new:
            self.saved = models.load(self.path, self._device)

    def write(self, learners: Learners) -> None:
        if self._is_ours:
            with warning_of_failure(lambda text: warnings.warn(text, stacklevel=2)):
                models.save(self.path, learners.saved(), self._device)
