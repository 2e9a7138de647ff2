"""The files and folders that commands write where the user says, and what they may replace."""

import contextlib
import errno
import glob
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from randori.base.errors import RandoriError, UsageError
from randori.base.paths import user_path
from randori.storage import checkpoints, files
from randori.storage.run import FRAMES, METRICS, RECORD, is_run

_HEAD_BYTES = 65_536
_DISK_FULL = errno.ENOSPC, errno.EDQUOT  # A failure, and not a mistake in the command.
_TEMP_MARKER = ".randori-"  # In each temporary name, so that none is ever the user's.

log = logging.getLogger(__name__)


def head(path: Path) -> bytes:
    """The start of a file, by which a command can tell its own output."""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


class Output:
    """A path for a command's output. It is checked at once, so that no work is lost to it.

    What is already there is replaced if it is empty, if `is_own` says that the same command wrote
    it, or with `overwrite`. Output that `is_data` may not be repeatable, so even the command's own
    needs `overwrite`. A folder is replaced only if it is the command's own. No part of a run is.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        overwrite: bool,
        is_own: Callable[[Path], bool] = lambda path: False,
        *,
        is_folder: bool = False,
        is_data: bool = False,
        hides_drafts: bool = False,
    ) -> None:
        self.path = user_path(path)
        self._resolved = self.path.resolve()  # An environment may change the working folder.
        self._overwrite = overwrite
        self._is_own = is_own
        self._is_folder = is_folder
        self._is_data = is_data
        self._stem = f".{self._resolved.name}" if hides_drafts else self._resolved.name
        if (refusal := self._refusal()) is not None:
            raise UsageError(refusal)
        with self._explaining_errors():
            self._resolved.parent.mkdir(parents=True, exist_ok=True)
            _remove(self._new_draft())

    def write(self, content: bytes) -> None:
        """Make the file in one step."""
        with self.drafted() as draft, self.writing():
            files.write_synced(draft, content)

    def rewrite(self, content: bytes) -> None:
        """As `write`, for a file that is written again and again by the same command."""
        self.write(content)
        self._is_data = False
        self._is_own = lambda found: found.read_bytes() == content

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """Explain a failure to write, such as a full disk."""
        return files.writing(self.path, files.TRY_AGAIN)

    @contextlib.contextmanager
    def drafted(self, is_worth_keeping: Callable[[], bool] | None = None) -> Iterator[Path]:
        """An empty file or folder under a temporary name, which then becomes the output.

        After an error it does so only if it `is_worth_keeping`. With that function, a draft that a
        killed process left is kept too.
        """
        with contextlib.ExitStack() as stack:
            with self._explaining_errors():
                lock = self._temp_path("lock")
                stack.enter_context(filelock.FileLock(lock, blocking=False))
                if os.name == "posix":  # On Windows, the lock removes its own file.
                    stack.callback(lock.unlink, missing_ok=True)
                pattern = f"{glob.escape(self._stem)}{_TEMP_MARKER}*{files.PARTIAL}"
                for leftover in self._resolved.parent.glob(pattern):
                    if is_worth_keeping is None or _is_empty(leftover):
                        _remove(leftover)
                    else:
                        log.warning(
                            "%s was left by a command that was killed. Rename it to use it.",
                            leftover,
                        )
                draft = self._new_draft()
            kept = False
            try:
                yield draft
                kept = True
            finally:
                if kept or (is_worth_keeping is not None and is_worth_keeping()):
                    self._put_in_place(draft)
                else:
                    _remove(draft)

    def _put_in_place(self, draft: Path) -> None:
        if self._refusal() is not None:
            kept = draft.rename(draft.with_suffix(self._resolved.suffix))
            raise RandoriError(f"Something else was put at {self.path}, so the output is {kept}.")
        with files.writing(self.path, f"Move {draft} there by hand."):
            replaced = self._temp_path(secrets.token_hex(4) + files.PARTIAL)
            if self._is_folder and self._resolved.exists():  # Only a file can replace in one step.
                self._resolved.rename(replaced)
            files.rename_synced(draft, self._resolved)
            _remove(replaced)

    def _refusal(self) -> str | None:
        """Why what is there now must not be replaced, if it must not."""
        found = self._resolved
        if not found.exists() or (found.is_dir() == self._is_folder and _is_empty(found)):
            return None
        of_a_run = is_run(found.parent) and found.name in (RECORD, METRICS, FRAMES)
        if of_a_run or checkpoints.is_checkpoint(found.parent):
            return f"{self.path} is part of a run. Choose another path."
        if not (found.is_file() or (self._is_folder and self._recognises(found))):
            return (
                f"{self.path} already exists, and holds more than this command writes, so it is "
                "never replaced. Choose a new path, such as one inside it."
            )
        if self._overwrite or (not self._is_data and self._recognises(found)):
            return None
        origin = "" if self._is_data else ", and is not known to be this command's earlier output"
        return (
            f"{self.path} already exists{origin}. Choose another path, or replace it with "
            "--overwrite."
        )

    def _recognises(self, found: Path) -> bool:
        try:
            return self._is_own(found)
        except Exception:  # It may be any file, and each format's reader fails in its own way.
            return False

    def _temp_path(self, ending: str) -> Path:
        return self._resolved.with_name(f"{self._stem}{_TEMP_MARKER}{ending}")

    def _new_draft(self) -> Path:
        draft = self._temp_path(secrets.token_hex(4) + files.PARTIAL)
        (draft.mkdir if self._is_folder else draft.touch)(exist_ok=False)
        return draft

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except filelock.Timeout:
            raise UsageError(f"Another process is writing {self.path}. Choose another.") from None
        except OSError as error:
            error_class = RandoriError if error.errno in _DISK_FULL else UsageError
            raise error_class(f"Cannot write {self.path}: {error.strerror}.") from None


def _is_empty(path: Path) -> bool:
    return not any(path.iterdir()) if path.is_dir() else path.is_file() and not path.stat().st_size


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()
