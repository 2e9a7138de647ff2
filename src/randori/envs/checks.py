"""Stops a bad step at the door, before it can reach statistics, weights or a checkpoint."""

import math

import numpy as np

from randori.base.errors import RandoriError, brief
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.env import EnvSpec, SeatGroup, Step
from randori.envs.space_spec import pick


def check_step(layout: EnvSpec, step: Step, was_alive: Array, number: int) -> None:
    """Raise an error that names the field, copy and seat of anything unusable in `step`."""
    copy, seat, any_truncated = _scan(
        step.rewards, step.terminated, step.truncated, step.finished, was_alive
    )
    if copy >= 0:
        if math.isfinite(reward := step.rewards[copy, seat]):
            raise _fault(
                "an episode's end that neither terminates nor truncates a life", number, copy, seat
            )
        raise _fault(f"a reward of {reward}", number, copy, seat)
    for index, group in enumerate(layout.groups):
        _check_observations(group, step.observations[index], step.acting, number)
        if any_truncated:
            _check_observations(group, step.final_observations[index], step.truncated, number)
        if (masks := step.masks[index]) is not None:
            copy, seat = _first_stuck(
                masks, step.acting, np.array(group.seats), group.actions.edges
            )
            if copy >= 0:
                raise _fault("a mask with no legal action", number, copy, seat)


def check_states(layout: EnvSpec, states: Array) -> None:
    """Likewise for global `states` [row, ...]."""
    assert layout.states is not None
    for leaf, _ in layout.states.find_invalid(states) if len(states) else ():
        flaw = "not finite" if leaf.counts is None else "outside its space"
        raise RandoriError(
            f"The environment gave a state{leaf.place} that is {flaw}. Mend its state(), or begin "
            "a run with `global_state=joined`."
        )


@kernel
def _scan(
    rewards: Array, terminated: Array, truncated: Array, finished: Array, was_alive: Array
) -> tuple[int, int, bool]:
    """The first copy and seat with a bad reward or ending, or -1, and whether any is truncated."""
    any_truncated = False
    for copy in range(rewards.shape[0]):
        for seat in range(rewards.shape[1]):
            any_truncated |= truncated[copy, seat]
            goes_on = was_alive[copy, seat] and not (
                terminated[copy, seat] or truncated[copy, seat]
            )
            if not math.isfinite(rewards[copy, seat]) or (finished[copy] and goes_on):
                return copy, seat, any_truncated
    return -1, -1, any_truncated


@kernel
def _first_stuck(masks: Array, acting: Array, seats: Array, edges: Array) -> tuple[int, int]:
    """The first copy and seat that must act and has a choice with no legal value, or -1."""
    for copy in range(len(masks)):
        for member in range(len(seats)):
            for part in range((len(edges) - 1) * acting[copy, seats[member]]):
                playable = False
                for action in range(edges[part], edges[part + 1]):
                    playable |= masks[copy, member, action]
                if not playable:
                    return copy, seats[member]
    return -1, -1


def _check_observations(group: SeatGroup, observations: Array, needed: Array, number: int) -> None:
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
            raise _fault(what, number, copy, group.seats[member])


def _fault(what: str, number: int, copy: int, seat: int) -> RandoriError:
    return RandoriError(
        f"The environment gave {what} at its step {number} (copy {copy}, seat {seat}). "
        "Nothing can be learned from that: mend the environment, then try again."
    )
