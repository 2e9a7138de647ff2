"""The reading of tables with a row for each step into frames.

Logs seldom hold a final observation. A trajectory that does not terminate then has no final row, so
its last decision is cloned but is no transition. A bad row is left out, and splits its trajectory.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from gymnasium.spaces import Box

from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.datasets import step_files
from randori.datasets.chunks import CHUNK_BYTES, ExtractedChunk, Problem, ReadChunk, is_held_out
from randori.datasets.frames import concat_frames, frame_type
from randori.datasets.settings import ExtractionSettings
from randori.datasets.step_columns import StepColumns, find_columns
from randori.datasets.step_files import Batch, Data
from randori.envs import masks
from randori.envs.env import EnvSpec, SeatGroup
from randori.envs.space_spec import SpaceSpec
from randori.envs.spaces import Leaf

ROWS = "rows"  # The unit in which a table is counted.
_MAX_TRAJECTORY = 2000  # Rows. A longer episode is read in pieces, which bounds the memory.
_ACTION_SLACK = 0.05  # Of its range, by which a logged action may pass a bound.
_MIN_ROWS_TO_JUDGE_ORDER = 20


def chunks_of(
    data: Data, first: int, env_spec: EnvSpec, settings: ExtractionSettings
) -> Iterator[ReadChunk]:
    """The trajectories of a table, which are numbered from `first`."""
    if env_spec.seats > 1:
        raise UsageError(f"A table of steps is for one agent. Give {data} a row for each game.")
    (group,) = env_spec.groups
    with step_files.opened(data) as file:
        columns = find_columns(data, file.headings, settings.columns, group)
        numbers = list(dict.fromkeys(heading for role in columns[:-1] for heading in role))
        labels = [each for each in columns.episode if each not in numbers]
        reader = _Reader(data, columns, group, first, settings.validation_share)
        size = max(CHUNK_BYTES // frame_type(group).itemsize, 16)
        for batch in file.batches(numbers, labels, size):
            yield reader.add(batch)
        yield reader.finish()


class _Reader:
    """It turns batches into chunks, and holds back the trajectory that may go on."""

    def __init__(
        self, data: Data, columns: StepColumns, group: SeatGroup, first: int, share: float
    ) -> None:
        self._data, self._columns, self._group, self._share = data, columns, group, share
        self._count = first  # The number of the next trajectory.
        frame = frame_type(group)
        following = (1 if columns.next_observation else 0,)
        flags = [(name, "?") for name in ("is_new", "is_bad", "is_final", "truncated", "has_next")]
        self._type = np.dtype(
            [("frame", frame), ("next", group.observations.type, following), *flags], align=True
        )
        self._held: Array = np.zeros(0, self._type)
        self._label: Array | None = None  # The last row's episode.

    def add(self, batch: Batch) -> ReadChunk:
        rows, problems = self._rows_of(batch)
        return self._chunk(concat_frames([self._held, rows]), problems, len(rows), is_last=False)

    def finish(self) -> ReadChunk:
        return self._chunk(self._held, [], 0, is_last=True)

    def _rows_of(self, batch: Batch) -> tuple[Array, list[Problem]]:
        """The rows of `batch`, each judged by itself."""
        columns, group = self._columns, self._group
        rows = np.zeros(len(batch.rows), self._type)
        frames, faults = rows["frame"], _Faults(self._data, batch)
        actions = faults.values(columns.action, _size(group.actions), "action")
        # A row with an observation and no action at all holds where an episode ended.
        rows["is_final"] = np.isnan(actions).all(axis=1) & ~faults.has_text(columns.action)
        acts = ~rows["is_final"]
        faults.write(frames["action"], group.actions, columns.action, "action", acts)
        faults.write(frames["observation"], group.observations, columns.observation, "observation")
        if columns.reward:
            rewards = faults.values(columns.reward, 1, "reward")
            faults.note(columns.reward, ~np.isfinite(rewards) & acts[:, None], "a finite number")
            frames["reward"] = np.where(acts, rewards[:, 0], 0)
        frames["terminated"] = faults.flags(columns.terminated, 1, "flag")[:, 0]
        rows["truncated"] = faults.flags(columns.truncated, 1, "flag")[:, 0]
        if columns.next_observation:
            following = faults.values(
                columns.next_observation, _size(group.observations), "observation"
            )
            rows["has_next"] = np.isfinite(following).all(axis=1)
            faults.write(
                rows["next"][:, 0],
                group.observations,
                columns.next_observation,
                "observation",
                rows["has_next"],
            )
        if group.masked:
            frames["mask"] = True
            if columns.mask:
                frames["mask"] = faults.flags(columns.mask, frames["mask"].shape[1], "mask")
            elif masks.in_observation(group.observations):
                frames["mask"] = frames["observation"][masks.KEY].reshape(len(rows), -1)
            chosen = group.actions.indices(frames["action"]) + group.actions.edges[:-1]
            is_illegal = ~np.take_along_axis(frames["mask"], chosen, axis=1) & acts[:, None]
            faults.note(columns.action[:1], is_illegal.any(axis=1, keepdims=True), "a legal action")
        rows["is_bad"] = faults.is_bad
        if columns.episode:
            rows["is_new"] = self._changes_of_episode(batch)
        return rows, faults.problems()

    def _changes_of_episode(self, batch: Batch) -> Array:
        """Whether each row's episode differs from the last row's. A blank is no change."""
        parts = [batch.columns[each].reshape(len(batch.rows), -1) for each in self._columns.episode]
        labels = np.concatenate([each.astype(str) for each in parts], axis=1)
        (said,) = np.nonzero(~np.isin(labels, ["", "nan", "None", "<NA>"]).all(axis=1))
        is_new = np.zeros(len(labels), bool)
        if not len(said):
            return is_new
        labels = labels[said]
        is_new[said[1:]] = (labels[1:] != labels[:-1]).any(axis=1)
        is_new[said[0]] = self._label is None or (labels[0] != self._label).any()
        self._label = labels[-1]
        is_jumbled = len(is_new) >= _MIN_ROWS_TO_JUDGE_ORDER and is_new.mean() > 0.5
        if is_jumbled and is_new.sum() > 2 * len(np.unique(labels, axis=0)):
            raise UsageError(
                f"In {self._data}, the rows of different episodes are mixed. Sort them by episode, "
                "and then by time."
            )
        return is_new

    def _chunk(self, rows: Array, problems: list[Problem], count: int, is_last: bool) -> ReadChunk:
        """The whole trajectories among `rows`. Unless it `is_last`, the final one is held back."""
        frames, is_final = rows["frame"], rows["is_final"]
        begins = rows["is_new"] | np.roll(frames["terminated"] | is_final | rows["is_bad"], 1)
        begins |= np.roll(rows["truncated"], 1) & ~is_final
        begins[:1] = True
        places = np.arange(len(rows))
        age = places - np.maximum.accumulate(places * begins)
        is_split = (age % _MAX_TRAJECTORY == 0) & ~begins & ~is_final & ~rows["is_bad"]
        first = begins | is_split
        end = len(rows) if is_last else int(np.flatnonzero(first)[-1])
        self._held = rows[end:].copy()

        # A final row may be what says that the episode terminated, and then it is not needed.
        closes = is_final & ~first & ~rows["is_bad"]
        terminated = frames["terminated"] | np.roll(closes & frames["terminated"], -1)
        is_decision = ~is_final & ~rows["is_bad"]
        # A decision that ends a trajectory is followed by the next observation, if that is known.
        next_row_shows = np.roll(closes | is_split, -1)
        is_ending = is_decision & ~terminated & np.roll(first | ~is_decision, -1)
        gets_final = is_ending & (next_row_shows | rows["has_next"])
        (kept,) = np.nonzero(is_decision[:end])
        source = kept.repeat(1 + gets_final[kept])
        found = frames.take(source)
        is_added = np.diff(source, prepend=-1) == 0
        found["first"], found["terminated"] = first[source] & ~is_added, terminated[source]
        found["span"] = found["weight"] = ~is_added
        found["reward"][is_added] = 0
        found["step"] = age[source] + is_added
        from_row = is_added & next_row_shows[source]
        found["observation"][from_row] = frames["observation"][source[from_row] + 1]
        found["mask"][is_added] = False
        found["mask"][from_row] = frames["mask"][source[from_row] + 1]
        if self._columns.next_observation:
            found["observation"][is_added & ~from_row] = rows["next"][
                source[is_added & ~from_row], 0
            ]

        numbers = self._count + np.arange(found["first"].sum())
        found["episode"] = self._count + found["first"].cumsum() - 1
        self._count += len(numbers)
        held_out = numbers[is_held_out(numbers, self._share)]
        return ReadChunk(ExtractedChunk([found], held_out, problems), count, ROWS)


class _Faults:
    """A reader of a batch's columns, which keeps the first fault of each row."""

    def __init__(self, data: Data, batch: Batch) -> None:
        self._data, self._batch = data, batch
        self.is_bad = np.zeros(len(batch.rows), bool)
        self._reasons: dict[int, tuple[str, str]] = {}

    def values(self, headings: Sequence[str], size: int, role: str) -> Array:
        """The numbers [row, entry] in these columns, which must have `size` entries together."""
        found = np.concatenate([self._batch.columns[each] for each in headings], axis=1)
        if found.shape[1] != size and np.isnan(found).all():
            return np.full((len(found), size), np.nan)
        if found.shape[1] != size:
            raise UsageError(
                f"The {role} has {size:,} numbers, and {self._data} gives {found.shape[1]:,}, in "
                f"{brief(list(headings))}. Check the environment, or name the columns in `columns`."
            )
        return found

    def has_text(self, headings: Sequence[str]) -> Array:
        """[row] whether any of these columns has text that is no number."""
        found = np.zeros(len(self.is_bad), bool)
        found[[row for heading, row in self._batch.texts if heading in headings]] = True
        return found

    def flags(self, headings: Sequence[str], size: int, role: str) -> Array:
        """The truth values [row, entry] in these columns, where a blank is false."""
        if not headings:
            return np.zeros((len(self.is_bad), size), bool)
        values = self.values(headings, size, role)
        is_blank = np.isnan(values) & ~self.has_text(headings)[:, None]
        self.note(headings, ~np.isin(values, (0, 1)) & ~is_blank, "true or false")
        return np.asarray(values == 1)

    def write(
        self,
        into: Array,
        spec: SpaceSpec,
        headings: Sequence[str],
        role: str,
        wanted: Array | None = None,
    ) -> None:
        """Write these columns `into` values of a space, in the rows that are `wanted` [row]."""
        values = self.values(headings, _size(spec), role)
        lows, highs, whole = np.concatenate([_limits(leaf, role) for leaf in spec.leaves], axis=1)
        skipped = False if wanted is None else ~wanted[:, None]
        is_finite = np.abs(values) < np.finfo(np.float32).max
        is_inside = (
            (values >= lows) & (values <= highs) & ((whole == 0) | (values == values.round()))
        )
        self.note(headings, ~(is_finite | skipped), "a finite number")
        self.note(headings, ~(is_inside | skipped), f"within the {role} space")
        values = np.where(is_finite & is_inside, values, np.clip(0, lows, highs))
        edges = np.cumsum([leaf.size for leaf in spec.leaves])[:-1]
        for part, own in zip(spec.parts(into), np.split(values, edges, axis=1), strict=True):
            part[...] = own.reshape(part.shape)

    def note(self, headings: Sequence[str], is_wrong: Array, expected: str) -> None:
        """Note the rows in which an entry of these columns `is_wrong` [row, entry]."""
        columns = self._batch.columns
        for row in np.flatnonzero(is_wrong.any(axis=1) & ~self.is_bad).tolist():
            entries = [(name, value) for name in headings for value in columns[name][row].tolist()]
            heading, value = entries[min(int(is_wrong[row].argmax()), len(entries) - 1)]
            cell = "a blank" if np.isnan(value) else f"{value:g}"
            if (heading, row) in self._batch.texts:
                cell = brief(self._batch.texts[heading, row])
            self._reasons[row] = heading, f"{cell} is not {expected}"
            self.is_bad[row] = True

    def problems(self) -> list[Problem]:
        """A problem for each bad row."""
        return [
            Problem(str(self._data), f"row {self._batch.rows[row]:,}, column {brief(heading)}", why)
            for row, (heading, why) in sorted(self._reasons.items())
        ]


def _size(spec: SpaceSpec) -> int:
    return sum(leaf.size for leaf in spec.leaves)


def _limits(leaf: Leaf, role: str) -> Array:
    """[3, entry] the least and greatest value that is accepted, and whether it must be whole."""
    if not isinstance(space := leaf.space, Box):
        assert leaf.counts is not None
        limits = leaf.starts, leaf.starts + leaf.counts - 1, 1
    elif space.low.dtype.kind != "f":
        limits = space.low, space.high, 1
    elif role == "action":  # One that is far outside is probably in other units.
        slack = _ACTION_SLACK * (space.high.astype(float) - space.low)
        slack = np.where(np.isfinite(slack), slack, 0)
        limits = space.low - slack, space.high + slack, 0
    else:  # Simulators' own observations often pass their bounds.
        limits = np.array(-np.inf), np.array(np.inf), 0
    return np.array([np.broadcast_to(each, leaf.shape).ravel() for each in limits], float)
