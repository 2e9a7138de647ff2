"""Writing files so that a crash leaves either the old version or the new one."""

import contextlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import filelock
from pydantic import BaseModel

from randori.base.errors import RandoriError, UsageError

Model = TypeVar("Model", bound=BaseModel)

FORMAT = 1  # Of runs and checkpoints.
PARTIAL = ".partial"  # Ends the name of anything that is not yet, or no longer, whole.
_PAUSES = 0.01, 0.05, 0.25, 1.0, 4.0  # Seconds.
_RESUME = "What was saved before is whole. Free some space or mend the cause, then resume the run."
TRY_AGAIN = "Free some space or mend the cause, then try again."


def parse_versioned(model: type[Model], content: bytes, path: Path) -> Model | None:
    """The JSON `content` of `path`, or None if it is damaged. A later release's is refused."""
    try:
        fields = json.loads(content)
        if (version := fields["format"]) <= FORMAT:
            return model.model_validate(fields)
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    raise UsageError(
        f"{path} is in format {version}, which is newer than this Randori reads (up to {FORMAT}). "
        "Upgrade Randori to open it."
    )


def partial(path: Path) -> Path:
    """The name that `path` has while it is not whole."""
    return path.with_name(path.name + PARTIAL)


def require_writable(path: Path) -> None:
    """Make a file's folder, and find out before any work whether it could be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        (trial := partial(path)).touch()
        trial.unlink()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def set_aside(path: Path, label: str) -> None:
    """Free the name of something that is in the way but must not be lost."""
    names = (f"{path.name}.{label}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    with writing(path):
        rename_synced(path, next(new for new in map(path.with_name, names) if not new.exists()))


def write_synced(path: Path, content: bytes) -> None:
    """Write a file, and wait until it is on the disk."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def rename_synced(old: Path, new: Path) -> None:
    """Rename in one step, and wait until the new name is on the disk."""
    for pause in _PAUSES if os.name == "nt" else ():  # It refuses while a reader has either open.
        try:
            old.replace(new)
            break
        except PermissionError:
            time.sleep(pause)
    else:
        old.replace(new)
    sync_folder(new.parent)


def sync_folder(folder: Path) -> None:
    """Wait until a folder's entries are on the disk, on systems that can say so."""
    with contextlib.suppress(OSError):  # Windows cannot open a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace_whole(path: Path, content: bytes, advice: str = _RESUME) -> None:
    """Give `path` new content in one step."""
    aside = partial(path)
    with writing(path, advice):
        write_synced(aside, content)
        rename_synced(aside, path)


@contextlib.contextmanager
def made_aside(
    path: Path, is_folder: bool, is_worth_keeping: Callable[[], bool] = lambda: False
) -> Iterator[Path]:
    """An empty file or folder, which then becomes the new `path`.

    After an error it does so only if it `is_worth_keeping`, and is otherwise removed.
    """
    if path.exists() and not (is_folder and path.is_dir() and not any(path.iterdir())):
        raise UsageError(f"{path} already exists. Choose another --out.")
    whole = path.resolve()
    aside = partial(whole)

    def remove() -> None:
        shutil.rmtree(aside, ignore_errors=True)
        aside.unlink(missing_ok=True)

    with contextlib.ExitStack() as held:
        try:
            whole.parent.mkdir(parents=True, exist_ok=True)
            lock = aside.with_name(aside.name + ".lock")
            held.enter_context(filelock.FileLock(lock, blocking=False))
            if os.name == "posix":  # On Windows, the lock removes its own file.
                held.callback(lock.unlink, missing_ok=True)
            remove()  # What a kill left.
            (aside.mkdir if is_folder else aside.touch)()
        except filelock.Timeout:
            raise UsageError(f"Another process is writing {path}. Choose another --out.") from None
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
        kept = False
        try:
            yield aside
            kept = True
        finally:
            with writing(path, f"Move {aside} there by hand."):
                if kept or is_worth_keeping():
                    if is_folder and whole.is_dir():  # Windows will not replace even an empty one.
                        whole.rmdir()
                    rename_synced(aside, whole)
                remove()


@contextlib.contextmanager
def writing(path: Path, advice: str = _RESUME) -> Iterator[None]:
    """Explain a failure to write `path`, such as a full disk."""
    try:
        yield
    except OSError as error:
        why = error.strerror or error
        raise RandoriError(f"Could not write {path}: {why}. {advice}") from error
