"""A race keeps each operator's result in a folder, so that it can be stopped and continued."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

import click


def race_folder(given: Path | None) -> Path:
    folder = given or Path(tempfile.mkdtemp(prefix="race-"))
    folder.mkdir(parents=True, exist_ok=True)
    click.echo(f"To continue this race if it is stopped: --folder {folder}", err=True)
    return folder


def result_path(folder: Path, *names: object) -> Path:
    return folder / (re.sub(r"[^a-z0-9]+", "-", " ".join(map(str, names)).lower()) + ".json")
