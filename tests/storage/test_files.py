import errno
import fcntl
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from randori.storage import files


@pytest.mark.parametrize("supported", [True, False])
def test_macos_flushes_the_drive_where_the_file_system_can(monkeypatch, supported):
    calls = []

    def control(descriptor, command):
        if not supported:
            raise OSError(errno.ENOTSUP, "Not supported")
        calls.append(command)

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
    files.replace_atomically(Path("file"), b"new")
    assert calls == ["full" if supported else "plain"] * 2  # The file, and then its folder.
