"""A team's experience: one row for each step in which any of its members acted.

Returns run along these rows, and not along a member's own. A member's would stop, or lose its
discount, when it died, and members would learn to die. QMIX replays the rows, and MAPPO makes a
rollout of them.

Rows come as `Episodes`, each of which is an episode or a piece of one. Its last row is either
`terminated`, or else a closing row, which holds what the team met next and is only bootstrapped
from.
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
    """The episodes and pieces that were completed during `steps` steps of play."""

    items: Episodes
    steps: int


def row_type(
    policies: Sequence[Policy], slots: Slots, state_spec: GlobalStateSpec, has_teacher: bool = False
) -> np.dtype[Any]:
    """The dtype of a row: a field for each policy, by its index, with an entry for each slot.

    The names of the fields are stored in checkpoints.
    """

    def member(policy: Policy) -> np.dtype[Any]:
        fields = [
            ("view", policy.preprocessor.form.type),  # The preprocessed observation.
            ("memory", np.float32, (policy.network_memory,)),  # The hidden state that read it.
            ("samples", np.float32, (policy.head.parts,)),
            ("log_prob", np.float32),
            ("teacher_odds", np.float32, (policy.head.params_size if has_teacher else 0,)),
            ("seat", np.int32),
            ("mask", bool, (policy.head.logits,)),
            ("acting", bool),  # If not, the other fields mean nothing.
            ("fresh", bool),  # This is the member's first decision since it joined.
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


def require_room(dtype: np.dtype[Any], rows: int, settings: str) -> None:
    """Refuse so many `rows`, which these `settings` ask for, if they would not fit in memory."""
    require_memory(Need("The buffered steps", rows * dtype.itemsize, f"Lower {settings}."))


def closing_rows(episodes: Episodes) -> Array:
    """A mask [row] of the rows that are only bootstrapped from."""
    closing = np.zeros(len(episodes.rows), bool)
    closing[episodes.lengths.cumsum() - 1] = True
    return np.asarray(closing & ~episodes.rows["terminated"])


def member_trajectories(
    episodes: Episodes, policy_index: int, wanted: Array | bool = True
) -> tuple[Array, Array, Array]:
    """One policy's decisions in the `wanted` [row] rows, ordered as its members' trajectories.

    Returns the row and the slot of each decision, and whether it begins a trajectory. One begins
    with each piece, and whenever a member returns after a death.
    """
    members = episodes.rows[str(policy_index)]
    slots, rows = np.nonzero(members["acting"].T & wanted)
    episode_of = np.arange(len(episodes.lengths)).repeat(episodes.lengths)[rows]
    is_new_run = np.ones(len(rows), bool)
    is_new_run[1:] = (episode_of[1:] != episode_of[:-1]) | (slots[1:] != slots[:-1])
    return rows, slots, is_new_run | members["fresh"][rows, slots]


def clipped_team_rewards(episodes: Episodes, max_reward: float | None) -> Array:
    """The team's rewards [row], clipped to ±`max_reward`."""
    return clipped_rewards(episodes.rows["reward"], max_reward)


def lambda_returns(
    episodes: Episodes, rewards: Array, values: Array, gamma: float, trace_lambda: float
) -> Array:
    """The TD(λ) returns [row].

        G[t] = reward[t] + gamma * ((1 - lambda) * value[t + 1] + lambda * G[t + 1])

    At a closing row G is the value itself, and after a terminated one both are 0.
    """
    closing, terminated = closing_rows(episodes), episodes.rows["terminated"]
    real, cut = ~closing, np.roll(closing, -1)
    trajectories = Trajectories(
        rewards[real], values[real], terminated[real], cut[real], values[closing], gamma
    )
    returns = values.astype(float)
    returns[real] += generalised_advantages(trajectories, trace_lambda)
    return returns


class TeamStepWriter:
    """A `TrajectoryWriter` that gives `TeamSteps`, in pieces of up to `sequence` steps.

    A team's row gathers its reward until the team decides again or the episode ends, whoever has
    died or joined meanwhile. Only complete pieces are given out. Here a lane is one team in one
    copy.
    """

    _limited_by = "`envs` or `sequence`"

    def __init__(
        self,
        env: Env,
        env_spec: EnvSpec,
        policies: Sequence[Policy],
        state_spec: GlobalStateSpec,
        sequence: int,
        has_teacher: bool = False,
    ) -> None:
        self._env_spec = env_spec
        self._policies = policies
        self._max_length = sequence
        self._has_teacher = has_teacher
        self._global_state = GlobalStateTracker(env, state_spec)
        self._slots = Slots(env_spec, [policy.group for policy in policies])

        lanes = env.copies * self._slots.teams
        dtype = row_type(policies, self._slots, state_spec, has_teacher)
        require_room(dtype, lanes * (sequence + 1), self._limited_by)
        self._rows = np.zeros((lanes, sequence + 1), dtype)  # [lane, time] the unfinished pieces
        self._lengths = np.zeros(lanes, np.int64)

        shape = env.copies, env_spec.seats
        self._has_acted = np.zeros(shape, bool)  # Since it last joined.
        # Of each seat after its last decision: the whole memory, and the mask that it had.
        self._memories = [np.zeros((*shape, each.memory_size), np.float32) for each in policies]
        self._masks = [np.zeros((*shape, each.head.logits), bool) for each in policies]
        self._finished: list[Episodes] = []
        self._steps = 0

    def decide(self, decisions: Sequence[Decision]) -> None:
        if not decisions:
            return
        lanes = np.unique(np.concatenate([self._lanes(t.copies, t.seats) for t, _, _ in decisions]))
        self._open_rows(lanes, self._global_state.now)
        for turn, choice, policy_index in decisions:
            assert choice.preprocessed_obs is not None
            at = turn.copies, turn.seats
            masks = True if turn.masks is None else turn.masks
            members, cells = self._write(
                policy_index, *at, choice.preprocessed_obs, turn.memory, masks
            )
            members["samples"][cells] = choice.samples
            members["log_prob"][cells] = choice.log_probs
            if choice.teacher_params is not None:
                members["teacher_odds"][cells] = choice.teacher_params
            self._has_acted[at] = True
            self._masks[policy_index][at] = masks
            self._memories[policy_index][at] = choice.memory[
                :, : self._memories[policy_index].shape[2]
            ]
        self._flush_all_but_latest(lanes[self._lengths[lanes] > self._max_length])

    def observe(self, step: Step) -> None:
        self._global_state.observe(step)
        self._steps += len(step.finished)
        members = self._slots.members  # [seat, team]
        lanes = np.flatnonzero(self._lengths)
        team_rewards = (step.rewards @ members).ravel()
        self._rows["reward"][lanes, self._lengths[lanes] - 1] += team_rewards[lanes]
        ended = step.terminated | step.truncated
        if not (ended.any() or step.finished.any()):
            return
        # A team is truncated if a member is, and none plays on. Any other end is a termination.
        cut = step.truncated & ~step.terminated & self._has_acted
        playing = (step.alive @ members) & ~step.finished[:, None]
        truncated = ((cut @ members) & ~playing).ravel()[lanes]
        terminated = step.finished.repeat(self._slots.teams)[lanes] & ~truncated
        self._rows["terminated"][lanes[terminated], self._lengths[lanes[terminated]] - 1] = True
        if truncated.any():
            self._add_closing_rows(lanes[truncated], cut, step)
        self._flush(lanes[terminated | truncated])
        self._has_acted &= ~ended

    def finish(self, step: Step) -> Any:
        nothing = Episodes(self._rows[:0, 0], self._lengths[:0], self._lengths[:0])
        experience = TeamSteps(Episodes.join([nothing, *self._finished]), self._steps)
        self._finished, self._steps = [], 0
        return experience

    def begin_task(self) -> None:
        """Drop the unfinished pieces, since the environment has changed in mid-episode."""
        self._lengths[:] = 0

    def state(self) -> State:
        return {
            "form": [self._max_length, self._has_teacher],
            "rows": as_columns(self._rows[self._filled(self._lengths)]),
            "lengths": self._lengths.copy(),
            "known": self._has_acted.copy(),
            "memories": [each.copy() for each in self._memories],
            "masks": [each.copy() for each in self._masks],
            "lookout": self._global_state.state(),
        }

    def fits(self, state: State) -> bool:
        return bool(state["form"] == [self._max_length, self._has_teacher])

    def restore(self, state: State | None, step: Step) -> None:
        self._global_state.restore(state and state["lookout"], step)
        self._lengths[:] = 0
        self._has_acted[:] = False
        self._finished, self._steps = [], 0
        if state is not None:
            self._lengths[:], self._has_acted[:] = state["lengths"], state["known"]
            rows = from_columns(self._rows.dtype, int(self._lengths.sum()), state["rows"])
            self._rows[self._filled(self._lengths)] = rows
            saved = [*state["memories"], *state["masks"]]
            for own, each in zip([*self._memories, *self._masks], saved, strict=True):
                own[:] = each

    def _lanes(self, copies: Array, seats: Array) -> Array:
        return np.asarray(copies * self._slots.teams + self._slots.team_of[seats])

    def _filled(self, lengths: Array) -> Array:
        """A mask [lane, time] of the first `lengths` [lane] rows."""
        return np.asarray(np.arange(self._max_length + 1) < lengths[:, None])

    def _open_rows(self, lanes: Array, states: Array) -> None:
        flat_rows = lanes * (self._max_length + 1) + self._lengths[lanes]
        rows: Array = np.zeros(len(lanes), self._rows.dtype)
        rows["state"] = states.reshape(-1).take(lanes)
        self._rows.reshape(-1).put(flat_rows, rows)
        self._lengths[lanes] += 1

    def _write(
        self, policy_index: int, copies: Array, seats: Array, obs: Array, memory: Array, masks: Any
    ) -> tuple[Array, tuple[Array, ...]]:
        """Write these members into their teams' latest rows. Returns their field and indices."""
        members, lanes = self._rows[str(policy_index)], self._lanes(copies, seats)
        slots = self._slots.slot_of[seats] - self._slots.spans[policy_index].start
        cells = lanes, self._lengths[lanes] - 1, slots
        members["view"][cells], members["mask"][cells] = obs, masks
        members["memory"][cells] = memory[:, : self._policies[policy_index].network_memory]
        members["seat"][cells], members["acting"][cells] = seats, True
        members["fresh"][cells] = ~self._has_acted[copies, seats]
        return members, cells

    def _add_closing_rows(self, lanes: Array, cut: Array, step: Step) -> None:
        """Give each of `lanes` a closing row, for its members that were `cut` [copy, seat]."""
        cut = self._next_to_act(lanes, cut, step.final_movers)
        self._global_state.mark_acting(self._global_state.last, cut)
        self._open_rows(lanes, self._global_state.last)
        for policy_index, policy in enumerate(self._policies):
            copies, seats = np.nonzero(cut & np.isin(range(cut.shape[1]), policy.group.seats))
            group = self._env_spec.place_of(policy.group.seats[0])[0]
            members = np.searchsorted(self._env_spec.groups[group].seats, seats)
            memory = self._memories[policy_index][copies, seats]
            masks = self._masks[policy_index][copies, seats]
            obs, _ = policy.preprocess(step.final_observations[group][copies, members], memory)
            if (final_masks := step.final_masks[group]) is not None:  # Or its last mask will do.
                given = final_masks[copies, members]
                masks = np.where(policy.group.actions.playable(given)[:, None], given, masks)
            self._write(policy_index, copies, seats, obs, memory, masks)

    def _next_to_act(self, lanes: Array, cut: Array, movers: Array) -> Array:
        """Where members take turns, as many of `cut` as acted last, from the copy's mover on."""
        chosen = np.zeros_like(cut)
        for lane in lanes.tolist():
            copy, team = divmod(lane, self._slots.teams)
            row = self._rows[lane, self._lengths[lane] - 1]
            fields = (row[str(policy_index)] for policy_index in range(len(self._policies)))
            acted = [seat for each in fields for seat in each["seat"][each["acting"]].tolist()]
            seats = np.flatnonzero(cut[copy] & self._slots.members[:, team]).tolist()
            first = acted[-1] + 1 if movers[copy] < 0 else int(movers[copy])
            seats.sort(key=lambda seat: (seat - first) % cut.shape[1])
            chosen[copy, seats[: len(acted)]] = True
        return chosen

    def _flush(self, lanes: Array) -> None:
        """Move the rows of `lanes` to the finished pieces."""
        if len(lanes):
            lengths = self._lengths[lanes]
            self._lengths[lanes] = 0
            pieces, times = np.nonzero(self._filled(lengths))
            rows = self._rows.reshape(-1).take(lanes[pieces] * (self._max_length + 1) + times)
            self._finished.append(Episodes(rows, lengths, np.ones_like(lengths)))

    def _flush_all_but_latest(self, lanes: Array) -> None:
        """Flush `lanes`. The latest row, still open, closes one piece and begins the next."""
        if len(lanes):
            latest = self._rows[lanes, self._lengths[lanes] - 1]
            self._flush(lanes)
            self._rows[lanes, 0] = latest
            self._lengths[lanes] = 1
