"""Paths as people type them."""

from __future__ import annotations

import os
from pathlib import Path


def typed_path(path: str | os.PathLike[str]) -> Path:
    """With its `~` expanded. `Path.expanduser` raises on a name such as `~draft`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
