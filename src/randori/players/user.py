"""Players that users write: a function, or a class with `act`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete

from randori.agents.legality import illegal, legal_actions
from randori.agents.player import ActInput, ActOutput, PolicyValue
from randori.base.errors import UsageError, brief
from randori.base.types import Array
from randori.envs.env import SeatGroup
from randori.envs.space_spec import SpaceSpec
from randori.maths.sampling import sample_categorical

_POSITIONAL_ONLY = inspect.Parameter.POSITIONAL_ONLY


def _mask(turn: ActInput, row: int) -> Array | None:
    if turn.masks is not None:
        return np.array(turn.masks[row])
    width = sum(turn.group.actions.choices)
    return np.ones(width, bool) if width else None


# The arguments that a player may ask for, and how each is read from a row of a turn.
_OFFERED: dict[str, Callable[[ActInput, int], Any]] = {
    "observation": lambda turn, row: turn.group.observations.read(turn.observations, row),
    "mask": _mask,
    "legal": legal_actions,
    "seat": lambda turn, row: int(turn.seats[row]),
    "rng": lambda turn, row: np.random.default_rng(turn.streams[row]),
    "action_space": lambda turn, row: turn.group.action_space,
}


class UserPlayer:
    """A player that calls the user's `source` for each decision, with the arguments that it names.

    A class gets a new instance for each seat in each episode, so its attributes are its memory.
    """

    def __init__(self, name: str, source: Any) -> None:
        self._name, self._source = name, source
        # A class has one number of memory, which is 0 when a seat needs a new instance.
        self.memory_size = 1 if isinstance(source, type) else 0
        self._instances: dict[tuple[int, int], Any] = {}
        if self.memory_size and _required_parameters(source):
            raise UsageError(
                "A policy's class is built with no arguments. Give each argument a default."
            )
        act = _act_of(source() if self.memory_size else source)
        if not callable(act):
            raise UsageError(f"{brief(source)} is not a function, or a class with an act() method.")
        self._arguments = _arguments_of(act)
        parameters = inspect.signature(act).parameters
        self._positional = [n for n in self._arguments if parameters[n].kind == _POSITIONAL_ONLY]
        self._positional.sort(key=list(parameters).index)

    def check_fit(self, group: SeatGroup) -> None:
        if "legal" in self._arguments.values() and not isinstance(group.action_space, Discrete):
            raise UsageError("`legal` is only for Discrete actions. Ask for `mask` instead.")

    def choose(self, turn: ActInput) -> ActOutput:
        action_spec = turn.group.actions
        actions = action_spec.zeros(len(turn.seats))
        probs = []
        for row, answer in enumerate(self._answers(turn)):
            if _is_distribution(answer, turn):
                probs.append(self._probs_from(answer, turn, row))
                index = sample_categorical(probs[-1][None], turn.streams[row:], turn.greedy)
                actions[row] = index[0] + action_spec.leaves[0].starts
            elif not write_action(action_spec, actions[row, ...], answer):
                raise illegal(self._name, answer, turn, row)
        stated_probs = np.array(probs) if len(probs) == len(actions) else None
        return ActOutput(actions, np.ones_like(turn.memory), probs=stated_probs)

    def analyse(self, turn: ActInput) -> PolicyValue:
        answers = enumerate(self._answers(turn))
        probs = np.array([self._probs_from(answer, turn, row) for row, answer in answers])
        return PolicyValue(probs, probs.argmax(axis=1), np.full(len(probs), np.nan))

    def _answers(self, turn: ActInput) -> Iterator[Any]:
        for row, lane in enumerate(zip(turn.copies.tolist(), turn.seats.tolist(), strict=True)):
            if self.memory_size and not (turn.memory[row, 0] and lane in self._instances):
                self._instances[lane] = self._source()
            act = _act_of(self._instances[lane] if self.memory_size else self._source)
            values = {name: _OFFERED[kind](turn, row) for name, kind in self._arguments.items()}
            try:
                yield act(*(values.pop(name) for name in self._positional), **values)
            except Exception as error:
                if turn.is_single_agent:
                    error.add_note(f"This came from the policy {self._name}.")
                else:
                    error.add_note(f"This came from the player {self._name}, in seat {lane[1]}.")
                raise

    def _probs_from(self, answer: Any, turn: ActInput, row: int) -> Array:
        """The probabilities [action] that the user's `answer` gives, checked for legality."""
        action_spec, legal = turn.group.actions, legal_actions(turn, row)
        probs = np.zeros(action_spec.choices)
        one = action_spec.zeros(1)
        for action, prob in answer.items() if _is_distribution(answer, turn) else [(answer, 1)]:
            if not write_action(action_spec, one[0, ...], action) or (prob and one[0] not in legal):
                raise illegal(self._name, action, turn, row)
            with contextlib.suppress(TypeError, ValueError):
                probs[one[0] - action_spec.leaves[0].starts] = prob
        if not (probs.min() >= 0 and abs(probs.sum() - 1) < 1e-4):
            raise UsageError(
                f"The policy {self._name} gave {brief(answer)}. A dict must give legal actions "
                "probabilities that add up to 1."
            )
        return np.asarray(probs / probs.sum())


def write_action(action_spec: SpaceSpec, into: Array, action: Any) -> bool:
    """Copy in one action, and say whether it lay in the space."""
    try:
        action_spec.write(into, action)
    except UsageError:
        return False
    for leaf, part in zip(action_spec.leaves, action_spec.parts(into), strict=True):
        space = leaf.space
        if isinstance(space, Box) and not ((space.low <= part) & (part <= space.high)).all():
            return False
    return not action_spec.find_invalid(into[None])


def _is_distribution(answer: Any, turn: ActInput) -> bool:
    return isinstance(answer, Mapping) and isinstance(turn.group.action_space, Discrete)


def _act_of(source: Any) -> Any:
    return getattr(source, "act", source)


def _required_parameters(function: Any) -> list[str]:
    """The arguments that `function` cannot do without."""
    with contextlib.suppress(ValueError):
        parameters = inspect.signature(function).parameters.values()
        variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
        return [p.name for p in parameters if p.default is p.empty and p.kind not in variadic]
    return []


def _arguments_of(act: Any) -> dict[str, str]:
    """The offered value to pass for each parameter of `act`. The first may have any name."""
    arguments = {name: name for name in inspect.signature(act).parameters if name in _OFFERED}
    for position, name in enumerate(_required_parameters(act)):
        if name not in arguments:
            if position or "observation" in arguments:
                raise UsageError(
                    f"A policy cannot be given `{name}`. It may ask for: {', '.join(_OFFERED)}."
                )
            arguments[name] = "observation"
    return arguments
