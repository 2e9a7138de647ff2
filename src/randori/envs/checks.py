"""Checks that stop a bad step before it reaches statistics, weights or a checkpoint."""

import math

import numpy as np

from randori.base.errors import RandoriError, brief
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.env import EnvSpec, SeatGroup, Step
from randori.envs.space_spec import pick


def check_step(env_spec: EnvSpec, step: Step, was_alive: Array, step_count: int) -> None:
    """Raise an error that names the field, copy and seat of anything unusable in `step`."""
    copy, seat, any_truncated = _first_bad_outcome(
        step.rewards, step.terminated, step.truncated, step.finished, was_alive
    )
    if copy >= 0:
        reward = step.rewards[copy, seat]
        if math.isfinite(reward):
            raise _step_error(
                env_spec,
                "an episode's end with an agent that is neither terminated nor truncated",
                step_count,
                copy,
                seat,
            )
        raise _step_error(env_spec, f"a reward of {reward}", step_count, copy, seat)
    for index, group in enumerate(env_spec.groups):
        _check_observations(env_spec, group, step.observations[index], step.acting, step_count)
        if any_truncated:
            _check_observations(
                env_spec, group, step.final_observations[index], step.truncated, step_count
            )
        if (masks := step.masks[index]) is not None:
            copy, seat = _first_without_legal_action(
                masks, step.acting, np.array(group.seats), group.actions.edges
            )
            if copy >= 0:
                raise _step_error(env_spec, "a mask with no legal action", step_count, copy, seat)


def check_states(env_spec: EnvSpec, states: Array) -> None:
    """Raise an error if any of the global `states` [row, ...] is unusable."""
    assert env_spec.states is not None
    for leaf, _ in env_spec.states.find_invalid(states) if len(states) else ():
        flaw = "not finite" if leaf.counts is None else "outside its space"
        raise RandoriError(
            f"The environment gave a state{leaf.place} that is {flaw}. Fix its state(), or start "
            "a run with `global_state=joined`."
        )


@kernel
def _first_bad_outcome(
    rewards: Array, terminated: Array, truncated: Array, finished: Array, was_alive: Array
) -> tuple[int, int, bool]:
    """The first copy and seat with a bad reward or ending, or -1, and whether any is truncated."""
    any_truncated = False
    for copy in range(rewards.shape[0]):
        for seat in range(rewards.shape[1]):
            any_truncated |= truncated[copy, seat]
            # When an episode finishes, every seat that was alive must end with it.
            goes_on = was_alive[copy, seat] and not (
                terminated[copy, seat] or truncated[copy, seat]
            )
            if not math.isfinite(rewards[copy, seat]) or (finished[copy] and goes_on):
                return copy, seat, any_truncated
    return -1, -1, any_truncated


@kernel
def _first_without_legal_action(
    masks: Array, acting: Array, seats: Array, edges: Array
) -> tuple[int, int]:
    """The first copy and seat that must act and has a choice with no legal value, or -1."""
    for copy in range(len(masks)):
        for member in range(len(seats)):
            if not acting[copy, seats[member]]:
                continue
            # Each discrete entry of the action needs a legal value in its slice of the mask.
            for part in range(len(edges) - 1):
                playable = False
                for action in range(edges[part], edges[part + 1]):
                    playable |= masks[copy, member, action]
                if not playable:
                    return copy, seats[member]
    return -1, -1


def _check_observations(
    env_spec: EnvSpec, group: SeatGroup, observations: Array, needed: Array, step_count: int
) -> None:
    if not group.observations.find_invalid(observations):
        return
    rows = observations.reshape(-1, *observations.shape[2:])
    for leaf, invalid in group.observations.find_invalid(rows):
        for copy, member in np.argwhere(invalid.reshape(len(needed), -1) & needed[:, group.seats]):
            flaw = "not finite" if leaf.counts is None else "outside its space"
            value = pick(group.observations.read(observations[copy], member), leaf, "observation")
            what = (
                f"an observation{leaf.place} that is {flaw}, {brief(np.asarray(value).tolist())},"
            )
            raise _step_error(env_spec, what, step_count, copy, group.seats[member])


def _step_error(
    env_spec: EnvSpec, what: str, step_count: int, copy: int, seat: int
) -> RandoriError:
    where = f"copy {copy}" if env_spec.seats == 1 else f"copy {copy}, seat {seat}"
    return RandoriError(
        f"The environment gave {what} at its step {step_count} ({where}). "
        "Fix the environment, then try again."
    )
