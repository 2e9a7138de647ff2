"""The checking of a table's cells against the spaces, which turns each row into a record."""

from collections.abc import Sequence

import numpy as np
from gymnasium.spaces import Box

from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.datasets.chunks import Problem
from randori.datasets.frames import frame_type
from randori.datasets.step_columns import StepColumns
from randori.datasets.step_files import Data, RowBatch
from randori.envs import masks
from randori.envs.env import SeatGroup
from randori.envs.space_spec import SpaceSpec
from randori.envs.spaces import Leaf

_ACTION_SLACK = 0.05  # Of its range, by which a logged action may pass a bound.
_MAX_NUMBER = float(np.finfo(np.float32).max)


def row_type(columns: StepColumns, group: SeatGroup) -> np.dtype[np.void]:
    """The record of one row."""
    fields = [
        ("frame", frame_type(group)),
        ("next", group.observations.type, (1 if columns.next_observation else 0,)),
        ("has_next", "?"),  # Whether `next` holds the observation that followed.
        ("truncated", "?"),
        ("is_final", "?"),  # It holds no decision, only the observation at an episode's end.
        ("is_bad", "?"),
        ("is_new", "?"),  # Its episode's label differs from the last row's. The caller sets this.
    ]
    return np.dtype(fields, align=True)


def checked_rows(
    data: Data, batch: RowBatch, columns: StepColumns, group: SeatGroup
) -> tuple[Array, list[Problem]]:
    """The rows of `batch` as `row_type`, each judged by itself, and a problem for each bad one."""
    rows = np.zeros(len(batch.rows), row_type(columns, group))
    frames, cells = rows["frame"], _Cells(data, batch)
    actions = cells.values(columns.action, _size(group.actions), "action")
    rewards = np.zeros((len(rows), 1))
    if columns.reward:
        rewards = cells.values(columns.reward, 1, "reward")

    # A row that has a reward is a step whose action is missing, and not a final observation.
    has_action = ~np.isnan(actions).all(axis=1) | cells.has_text(columns.action)
    acts = has_action | (np.abs(rewards[:, 0]) > 0)
    rows["is_final"] = ~acts

    cells.write(frames["action"], group.actions, columns.action, "action", acts)
    cells.write(frames["observation"], group.observations, columns.observation, "observation")
    is_finite = np.abs(rewards) < _MAX_NUMBER
    cells.note(columns.reward, ~is_finite & acts[:, None], "a finite number")
    frames["reward"] = np.where(is_finite, rewards, 0)[:, 0]
    frames["terminated"] = cells.flags(columns.terminated, 1, "flag")[:, 0]
    rows["truncated"] = cells.flags(columns.truncated, 1, "flag")[:, 0]
    if headings := columns.next_observation:
        following = cells.values(headings, _size(group.observations), "observation")
        has_next = rows["has_next"] = np.asarray(np.isfinite(following).all(axis=1))
        cells.write(rows["next"][:, 0], group.observations, headings, "observation", has_next)
    if group.masked:
        frames["mask"] = True
        if columns.mask:
            frames["mask"] = cells.flags(columns.mask, frames["mask"].shape[1], "mask")
        elif masks.in_observation(group.observations):
            frames["mask"] = frames["observation"][masks.KEY].reshape(len(rows), -1)
        chosen = group.actions.indices(frames["action"]) + group.actions.edges[:-1]
        is_illegal = ~np.take_along_axis(frames["mask"], chosen, axis=1) & acts[:, None]
        cells.note(columns.action[:1], is_illegal.any(axis=1, keepdims=True), "a legal action")
    rows["is_bad"] = cells.is_bad
    return rows, cells.problems()


class _Cells:
    """A reader of a batch's columns, which keeps the first fault of each row."""

    def __init__(self, data: Data, batch: RowBatch) -> None:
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
        is_finite = np.abs(values) < _MAX_NUMBER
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
