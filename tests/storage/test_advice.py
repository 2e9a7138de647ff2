import errno

import numpy as np
import pytest
from PIL import Image

from randori import RandoriError
from randori.storage import files
from randori.storage.results import ResultsFile
from randori.storage.video import Video


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    "write",
    [
        lambda: ResultsFile("results.json").write({}),
        lambda: Video("film.gif").write(iter(np.zeros((2, 4, 4, 3), np.uint8)), 10),
    ],
)
def test_a_full_disk_does_not_advise_resuming_where_there_is_no_run(write, monkeypatch):
    monkeypatch.setattr(files, "write_synced", full_disk)
    monkeypatch.setattr(Image.Image, "save", full_disk)
    with pytest.raises(RandoriError, match=r"No space left.*try again"):
        write()
