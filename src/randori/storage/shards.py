"""The large parts of a checkpoint that earlier ones hold too. Each file is named by its checksum.

A checkpoint gets a hard link to the copy in the one before. So the bytes are written and stored
once, and still each folder is whole and can be moved or deleted alone.
"""

import contextlib
import hashlib
import logging
import os
from pathlib import Path

import numpy as np
import safetensors.numpy

from randori.base.errors import UsageError
from randori.base.types import Array, Shard
from randori.storage import files

log = logging.getLogger(__name__)


def store(shard: Shard, folder: Path) -> str:
    """Put `shard` in `folder`, and return its name there."""
    if shard.file is not None:
        with contextlib.suppress(OSError):  # It has gone, or this file system has no links.
            os.link(shard.file, folder / shard.file.name)
            return shard.file.name
    arrays = {name: np.require(each, requirements="C") for name, each in shard.arrays().items()}
    content = safetensors.numpy.save(arrays)
    path = folder / _name(content)
    path.unlink(missing_ok=True)  # A crash may have left a link, and others share its bytes.
    files.write_synced(path, content)
    return path.name


def find(folder: Path, name: str) -> Shard:
    """The shard with this name. It is read, and checked, when its arrays are asked for."""
    path = folder / Path(name).name

    def arrays() -> dict[str, Array]:
        try:
            if _name(content := path.read_bytes()) == name:
                return safetensors.numpy.load(content)
        except PermissionError as error:
            raise UsageError(f"Could not read {path}: {error.strerror}.") from None
        except OSError:
            pass
        # Every checkpoint shares it, so to pass over this one would lose the whole run.
        log.warning("%s is damaged or missing, so the run goes on without its content.", path)
        return {}

    return Shard(arrays, path)


def _name(content: bytes) -> str:
    return f"shard-{hashlib.sha256(content).hexdigest()}.safetensors"
