import os
from pathlib import Path

from harl.core.files import replacing


def test_two_writers_have_drafts_of_their_own_and_the_folder_is_synced_last(monkeypatch):
    path, synced = Path("file").absolute(), []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    with replacing(path) as first, replacing(path) as second:
        first.write_text("first")
        second.write_text("second")
    assert (path.read_text(), list(path.parent.iterdir())) == ("first", [path])
    assert [exists for _, exists in synced[:2]] == [False, True]
    assert synced[-2:] == [(path.stat().st_ino, True), (path.parent.stat().st_ino, True)]
