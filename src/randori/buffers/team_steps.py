"""Writes down teams' play, as `randori.buffers.team_steps` describes.

A team's experience: one row for each step in which any of its members acted.

An item is an episode, or a piece of one. Its last row is either `terminated`, or else closes it:
that holds what the team really met next, and is there only to be bootstrapped from.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from randori.agents.policy import Policy
from randori.base.memory import Need, require_memory
from randori.base.types import Array, State
from randori.buffers.columns import as_columns, from_columns
from randori.buffers.global_state import GlobalStateSpec, GlobalStateTracker
from randori.buffers.replay import Episodes
from randori.collect.runner import Decision
from randori.envs.env import Env, EnvSpec, Step
from randori.envs.teams import Slots
from randori.maths.returns import Trajectories, clipped_rewards, generalised_advantages


class TeamSteps(NamedTuple):
    """The items that became whole during so many `steps` of play."""

    items: Episodes
    steps: int


def row_type(
    policies: Sequence[Policy], slots: Slots, state_spec: GlobalStateSpec, taught: bool = False
) -> np.dtype[Any]:
    """A row has a field for each policy, by its number, with an entry for each of its `slots`."""

    def member(policy: Policy) -> np.dtype[Any]:
        fields = [
            ("view", policy.preprocessor.form.type),
            ("memory", np.float32, (policy.network_memory,)),  # With which it read the view.
            ("samples", np.float32, (policy.head.parts,)),
            ("log_prob", np.float32),
            ("teacher_odds", np.float32, (policy.head.params_size * taught,)),
            ("seat", np.int32),
            ("mask", bool, (policy.head.logits,)),
            ("acting", bool),  # If not, the rest is junk.
            ("fresh", bool),  # This is the first decision of a life.
        ]
        return np.dtype(fields, align=True)

    pairs = enumerate(zip(policies, slots.spans, strict=True))
    members = [(str(n), member(each), (span.stop - span.start,)) for n, (each, span) in pairs]
    common = [
        ("state", state_spec.form.type),
        ("reward", np.float64),
        ("terminated", bool),
        ("carried", bool),  # It was decided in an earlier fragment.
    ]
    return np.dtype([*members, *common], align=True)


def require_room(kind: np.dtype[Any], rows: int, settings: str) -> None:
    """Refuse so many `rows`, which these `settings` ask for, if they could not be held at once."""
    require_memory(Need("The steps in hand", rows * kind.itemsize, f"Lower {settings}."))


def closing_rows(items: Episodes) -> Array:
    """[row] true where a row is there only to be bootstrapped from."""
    closing = np.zeros(len(items.rows), bool)
    closing[items.lengths.cumsum() - 1] = True
    return np.asarray(closing & ~items.rows["terminated"])


def lives(items: Episodes, number: int, wanted: Array | bool = True) -> tuple[Array, Array, Array]:
    """One policy's decisions in the `wanted` [row] rows, with each life in an item kept together.

    Returns the row and the slot of each, and whether it is the first of its life in its item.
    """
    members = items.rows[str(number)]
    slots, rows = np.nonzero(members["acting"].T & wanted)
    owners = np.arange(len(items.lengths)).repeat(items.lengths)[rows]
    moved = (np.diff(owners, prepend=-1) != 0) | (np.diff(slots, prepend=-1) != 0)
    return rows, slots, moved | members["fresh"][rows, slots]


def paid(items: Episodes, most: float | None) -> Array:
    """[row] the rewards, clipped to a size of `most`."""
    return clipped_rewards(items.rows["reward"], most)


def lambda_returns(
    items: Episodes, rewards: Array, values: Array, gamma: float, trace_lambda: float
) -> Array:
    """[row] G[t] = reward[t] + gamma * ((1 - lambda) * value[t + 1] + lambda * G[t + 1]).

    At a closing row G is the value itself, and after a terminated one both are 0.
    """
    closing, terminated = closing_rows(items), items.rows["terminated"]
    real, cut = ~closing, np.roll(closing, -1)
    trajectories = Trajectories(
        rewards[real], values[real], terminated[real], cut[real], values[closing], gamma
    )
    returns = values.astype(float)
    returns[real] += generalised_advantages(trajectories, trace_lambda)
    return returns


class TeamStepWriter:
    """A `TrajectoryWriter` whose experience is `TeamSteps`, in items of up to `sequence` steps.

    A team's row gathers its reward until the team decides again or the episode ends, whoever has
    died or joined meanwhile. A piece is handed over only when it is whole. A lane is one team in
    one copy.
    """

    _limited_by = "`envs` or `sequence`"

    def __init__(
        self,
        env: Env,
        layout: EnvSpec,
        policies: Sequence[Policy],
        state_spec: GlobalStateSpec,
        sequence: int,
        taught: bool = False,
    ) -> None:
        self._layout, self._policies, self._lookout = (
            layout,
            policies,
            GlobalStateTracker(env, state_spec),
        )
        self._slots = slots = Slots(layout, [policy.group for policy in policies])
        self._sequence, self._taught, lanes = sequence, taught, env.copies * slots.teams
        kind = row_type(policies, slots, state_spec, taught)
        require_room(kind, lanes * (sequence + 1), self._limited_by)
        self._rows = np.zeros((lanes, sequence + 1), kind)
        self._lengths = np.zeros(lanes, np.int64)
        seats = env.copies, layout.seats
        self._known = np.zeros(seats, bool)  # It has decided something in this life.
        # Of each seat after its last decision: the whole memory, and the mask that it had.
        self._memories = [np.zeros((*seats, each.memory_size), np.float32) for each in policies]
        self._masks = [np.zeros((*seats, each.head.logits), bool) for each in policies]
        self._done: list[Episodes] = []
        self._steps = 0

    def decide(self, decisions: Sequence[Decision]) -> None:
        if not decisions:
            return
        lanes = np.unique(np.concatenate([self._lanes(t.copies, t.seats) for t, _, _ in decisions]))
        self._open_rows(lanes, self._lookout.now)
        for turn, choice, number in decisions:
            assert choice.views is not None
            at = turn.copies, turn.seats
            masks = True if turn.masks is None else turn.masks
            members, cells = self._write(number, *at, choice.views, turn.memory, masks)
            members["samples"][cells], members["log_prob"][cells] = choice.samples, choice.log_probs
            if choice.teacher_odds is not None:
                members["teacher_odds"][cells] = choice.teacher_odds
            self._known[at], self._masks[number][at] = True, masks
            self._memories[number][at] = choice.memory[:, : self._memories[number].shape[2]]
        self._hand_over_all_but_the_latest(lanes[self._lengths[lanes] > self._sequence])

    def observe(self, step: Step) -> None:
        self._lookout.observe(step)
        self._steps += len(step.finished)
        members, lanes = self._slots.members, np.flatnonzero(self._lengths)
        paid = (step.rewards @ members).ravel()
        self._rows["reward"][lanes, self._lengths[lanes] - 1] += paid[lanes]
        ended = step.terminated | step.truncated
        if not (ended.any() or step.finished.any()):
            return
        cut = step.truncated & ~step.terminated & self._known
        playing = (step.alive @ members) & ~step.finished[:, None]
        stopped = ((cut @ members) & ~playing).ravel()[lanes]
        over = step.finished.repeat(self._slots.teams)[lanes] & ~stopped
        self._rows["terminated"][lanes[over], self._lengths[lanes[over]] - 1] = True
        if stopped.any():
            self._close(lanes[stopped], cut, step)
        self._hand_over(lanes[over | stopped])
        self._known &= ~ended

    def finish(self, step: Step) -> Any:
        nothing = Episodes(self._rows[:0, 0], self._lengths[:0], self._lengths[:0])
        experience = TeamSteps(Episodes.join([nothing, *self._done]), self._steps)
        self._done, self._steps = [], 0
        return experience

    def begin_task(self) -> None:
        """The environment has changed in mid-episode, so forget the steps that are held back."""
        self._lengths[:] = 0

    def state(self) -> State:
        return {
            "form": [self._sequence, self._taught],
            "rows": as_columns(self._rows[self._held(self._lengths)]),
            "lengths": self._lengths.copy(),
            "known": self._known.copy(),
            "memories": [each.copy() for each in self._memories],
            "masks": [each.copy() for each in self._masks],
            "lookout": self._lookout.state(),
        }

    def fits(self, state: State) -> bool:
        return bool(state["form"] == [self._sequence, self._taught])

    def restore(self, state: State | None, step: Step) -> None:
        self._lookout.restore(state and state["lookout"], step)
        self._lengths[:], self._known[:], self._done, self._steps = 0, False, [], 0
        if state is not None:
            self._lengths[:], self._known[:] = state["lengths"], state["known"]
            rows = from_columns(self._rows.dtype, int(self._lengths.sum()), state["rows"])
            self._rows[self._held(self._lengths)] = rows
            saved = [*state["memories"], *state["masks"]]
            for own, each in zip([*self._memories, *self._masks], saved, strict=True):
                own[:] = each

    def _lanes(self, copies: Array, seats: Array) -> Array:
        return np.asarray(copies * self._slots.teams + self._slots.team_of[seats])

    def _held(self, lengths: Array) -> Array:
        return np.asarray(np.arange(self._sequence + 1) < lengths[:, None])

    def _open_rows(self, lanes: Array, states: Array) -> None:
        places = lanes * (self._sequence + 1) + self._lengths[lanes]
        rows: Array = np.zeros(len(lanes), self._rows.dtype)
        rows["state"] = states.reshape(-1).take(lanes)
        self._rows.reshape(-1).put(places, rows)
        self._lengths[lanes] += 1

    def _write(
        self, number: int, copies: Array, seats: Array, views: Array, memory: Array, masks: Any
    ) -> tuple[Array, tuple[Array, ...]]:
        """Enter these members in their teams' latest rows, and return where they are."""
        members, lanes = self._rows[str(number)], self._lanes(copies, seats)
        slots = self._slots.slot_of[seats] - self._slots.spans[number].start
        cells = lanes, self._lengths[lanes] - 1, slots
        members["view"][cells], members["mask"][cells] = views, masks
        members["memory"][cells] = memory[:, : self._policies[number].network_memory]
        members["seat"][cells], members["acting"][cells] = seats, True
        members["fresh"][cells] = ~self._known[copies, seats]
        return members, cells

    def _close(self, lanes: Array, cut: Array, step: Step) -> None:
        """Give each of `lanes` a row for the members that were `cut` [copy, seat] short."""
        cut = self._next_to_act(lanes, cut, step.final_movers)
        self._lookout.mark_acting(self._lookout.last, cut)
        self._open_rows(lanes, self._lookout.last)
        for number, policy in enumerate(self._policies):
            copies, seats = np.nonzero(cut & np.isin(range(cut.shape[1]), policy.group.seats))
            group = self._layout.place_of(policy.group.seats[0])[0]
            members = np.searchsorted(self._layout.groups[group].seats, seats)
            memory = self._memories[number][copies, seats]
            masks = self._masks[number][copies, seats]
            views, _ = policy.look(step.final_observations[group][copies, members], memory)
            if (finals := step.final_masks[group]) is not None:  # Failing that, its last will do.
                given = finals[copies, members]
                masks = np.where(policy.group.actions.playable(given)[:, None], given, masks)
            self._write(number, copies, seats, views, memory, masks)

    def _next_to_act(self, lanes: Array, cut: Array, movers: Array) -> Array:
        """Where members take turns, as many of `cut` as acted last, from the copy's mover on."""
        chosen = np.zeros_like(cut)
        for lane in lanes.tolist():
            copy, team = divmod(lane, self._slots.teams)
            row = self._rows[lane, self._lengths[lane] - 1]
            fields = (row[str(number)] for number in range(len(self._policies)))
            acted = [seat for each in fields for seat in each["seat"][each["acting"]].tolist()]
            seats = np.flatnonzero(cut[copy] & self._slots.members[:, team]).tolist()
            first = acted[-1] + 1 if movers[copy] < 0 else int(movers[copy])
            seats.sort(key=lambda seat: (seat - first) % cut.shape[1])
            chosen[copy, seats[: len(acted)]] = True
        return chosen

    def _hand_over(self, lanes: Array) -> None:
        if len(lanes):
            lengths, self._lengths[lanes] = self._lengths[lanes], 0
            pieces, times = np.nonzero(self._held(lengths))
            rows = self._rows.reshape(-1).take(lanes[pieces] * (self._sequence + 1) + times)
            self._done.append(Episodes(rows, lengths, np.ones_like(lengths)))

    def _hand_over_all_but_the_latest(self, lanes: Array) -> None:
        """The latest row, which is still open, closes one piece and begins the next."""
        if len(lanes):
            latest = self._rows[lanes, self._lengths[lanes] - 1]
            self._hand_over(lanes)
            self._rows[lanes, 0], self._lengths[lanes] = latest, 1
