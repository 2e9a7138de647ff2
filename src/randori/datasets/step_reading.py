"""The cutting of a table with a row for each step into trajectories of frames.

Logs seldom hold a final observation. A trajectory that does not terminate then has no final row, so
its last decision is cloned but is no transition. A bad row is left out, and splits its trajectory.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from randori.base.errors import UsageError
from randori.base.types import Array
from randori.datasets import step_files
from randori.datasets.chunks import CHUNK_BYTES, ExtractedChunk, Problem, ReadChunk, is_held_out
from randori.datasets.frames import concat_frames, frame_type
from randori.datasets.settings import ExtractionSettings
from randori.datasets.step_cells import checked_rows, row_type
from randori.datasets.step_columns import find_columns
from randori.datasets.step_files import Data, RowBatch
from randori.envs.env import EnvSpec

ROWS = "rows"  # The unit in which a table is counted.
_MAX_TRAJECTORY = 2000  # Rows. A longer episode is read in pieces, which bounds the memory.
_MIN_ROWS_TO_JUDGE_ORDER = 20


def chunks_of(
    data: Data, first: int, env_spec: EnvSpec, settings: ExtractionSettings
) -> Iterator[ReadChunk]:
    """The trajectories of a table, which are numbered from `first`."""
    if env_spec.seats > 1:
        raise UsageError(f"A table of steps is for one agent. Give {data} a row for each game.")
    (group,) = env_spec.groups

    def chunk(frames: Array, problems: list[Problem], row_count: int) -> ReadChunk:
        nonlocal first
        numbers = first + np.arange(frames["first"].sum())
        frames["episode"] = first + frames["first"].cumsum() - 1
        first += len(numbers)
        held_out = numbers[is_held_out(numbers, settings.validation_share)]
        return ReadChunk(ExtractedChunk([frames], held_out, problems), row_count, ROWS)

    with step_files.opened(data) as file:
        columns = find_columns(data, file.headings, settings.columns, group)
        numeric = list(dict.fromkeys(heading for role in columns[:-1] for heading in role))
        labels = [each for each in columns.episode if each not in numeric]
        episodes = _EpisodeLabels(data, columns.episode)
        size = max(CHUNK_BYTES // frame_type(group).itemsize, 16)
        waiting = np.zeros(0, row_type(columns, group))
        for batch in file.batches(numeric, labels, size):
            rows, problems = checked_rows(data, batch, columns, group)
            if columns.episode:
                rows["is_new"] = episodes.changes(batch)
            frames, waiting = _cut(concat_frames([waiting, rows]), is_last=False)
            yield chunk(frames, problems, len(rows))
        yield chunk(_cut(waiting, is_last=True)[0], [], 0)


class _EpisodeLabels:
    """A reader of the columns that name each row's episode, from one batch to the next."""

    def __init__(self, data: Data, headings: Sequence[str]) -> None:
        self._data, self._headings = data, headings
        self._last: Array | None = None

    def changes(self, batch: RowBatch) -> Array:
        """[row] whether its episode differs from the last row's. A blank is no change."""
        parts = [batch.columns[each].reshape(len(batch.rows), -1) for each in self._headings]
        labels = np.concatenate(list(map(_as_text, parts)), axis=1)
        (labelled,) = np.nonzero(~np.isin(labels, ["", "nan", "None", "<NA>"]).all(axis=1))
        is_new = np.zeros(len(labels), bool)
        if not len(labelled):
            return is_new
        labels = labels[labelled]
        is_new[labelled[1:]] = (labels[1:] != labels[:-1]).any(axis=1)
        is_new[labelled[0]] = self._last is None or (labels[0] != self._last).any()
        self._last = labels[-1]
        changes_often = len(is_new) >= _MIN_ROWS_TO_JUDGE_ORDER and is_new.mean() > 0.5
        if changes_often and is_new.sum() > 2 * len(np.unique(labels, axis=0)):
            raise UsageError(
                f"In {self._data}, the rows of different episodes are mixed. Sort them by episode, "
                "and then by time."
            )
        return is_new


def _as_text(labels: Array) -> Array:
    """`labels` as text. Whole numbers come as floats in a batch with a blank, so 7.0 is 7."""
    text = labels.astype(str)
    if labels.dtype.kind == "f":
        is_whole = (labels == labels.round()) & (np.abs(labels) < 2**53)
        text[is_whole] = labels[is_whole].astype(np.int64).astype(str)
    return text


def _cut(rows: Array, is_last: bool) -> tuple[Array, Array]:
    """The frames of the whole trajectories in `rows`, and the rows of one that may yet go on."""
    frames, is_final, is_bad = rows["frame"], rows["is_final"], rows["is_bad"]
    is_decision = ~is_final & ~is_bad

    # Where episodes begin. A truncated step may still be followed by its final row.
    begins = rows["is_new"] | _of_previous(frames["terminated"] | ~is_decision)
    begins |= _of_previous(rows["truncated"]) & ~is_final
    begins[:1] = True
    places = np.arange(len(rows))
    age = places - np.maximum.accumulate(places * begins)
    begins_piece = (age % _MAX_TRAJECTORY == 0) & ~begins & is_decision
    first = begins | begins_piece
    end = len(rows) if is_last else int(np.flatnonzero(first)[-1])

    # How they end. A final row may be what says that the episode terminated.
    closes = is_final & ~first & ~is_bad
    terminated = frames["terminated"] | _of_next(closes & frames["terminated"], False)
    is_cut_short = is_decision & ~terminated & _of_next(first | ~is_decision, True)
    next_row_is_final = _of_next(closes | begins_piece, False)
    gets_final = is_cut_short & (next_row_is_final | rows["has_next"])

    # A frame for each decision, and after it a copy wherever a final observation is known.
    (decisions,) = np.nonzero(is_decision[:end])
    source = decisions.repeat(1 + gets_final[decisions])  # [frame] its row
    is_copy = np.diff(source, prepend=-1) == 0
    found = frames.take(source)
    found["first"] = first[source] & ~is_copy
    found["terminated"] = terminated[source]
    found["step"] = age[source] + is_copy
    found["span"] = found["weight"] = ~is_copy
    found["reward"][is_copy] = 0

    # Each copy becomes the final frame.
    from_row = is_copy & next_row_is_final[source]
    found["observation"][from_row] = frames["observation"][source[from_row] + 1]
    found["mask"][from_row] = frames["mask"][source[from_row] + 1]
    if (from_column := is_copy & ~from_row).any():
        found["observation"][from_column] = rows["next"][source[from_column], 0]
        found["mask"][from_column] = False
    return found, rows[end:].copy()


def _of_previous(flags: Array) -> Array:
    """[row] the flag of the row before."""
    return np.append(False, flags)[:-1]


def _of_next(flags: Array, at_end: bool) -> Array:
    """[row] the flag of the row after."""
    return np.append(flags, at_end)[1:]
