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
from randori.maths.sampling import draw_from

_OFFERED = "observation", "mask", "legal", "seat", "rng", "action_space"
_BY_PLACE = inspect.Parameter.POSITIONAL_ONLY


class UserPlayer:
    """Calls `source` for each decision, with the arguments that it names.

    A class gets a new instance for each life of each seat, so its attributes are its memory.
    """

    def __init__(self, name: str, source: Any) -> None:
        self._name, self._source = name, source
        self.memory_size = int(isinstance(source, type))  # It marks the start of a life.
        self._lives: dict[tuple[int, int], Any] = {}
        if self.memory_size and _lacks(source):
            raise UsageError("A player's class is built with no arguments. Give each a default.")
        if not callable(act := _act_of(source() if self.memory_size else source)):
            raise UsageError(f"{brief(source)} is not a function, or a class with an act() method.")
        self._wanted = _wanted_by(act)
        parameters = inspect.signature(act).parameters
        self._by_place = [n for n in self._wanted if parameters[n].kind == _BY_PLACE]
        self._by_place.sort(key=list(parameters).index)

    def check_fit(self, group: SeatGroup) -> None:
        if "legal" in self._wanted.values() and not isinstance(group.action_space, Discrete):
            raise UsageError("`legal` is only for Discrete actions. Ask for `mask` instead.")

    def choose(self, turn: ActInput) -> ActOutput:
        form = turn.group.actions
        actions, odds = form.zeros(len(turn.seats)), []
        for row, answer in enumerate(self._answers(turn)):
            if _is_odds(answer, turn):
                odds.append(self._odds(answer, turn, row))
                index = draw_from(odds[-1][None], turn.streams[row:], turn.greedy)
                actions[row] = index[0] + form.leaves[0].starts
            elif not write_action(form, actions[row, ...], answer):
                raise illegal(self._name, answer, turn, row)
        stated = np.array(odds) if len(odds) == len(actions) else None
        return ActOutput(actions, np.ones_like(turn.memory), odds=stated)

    def analyse(self, turn: ActInput) -> PolicyValue:
        answers = enumerate(self._answers(turn))
        odds = np.array([self._odds(answer, turn, row) for row, answer in answers])
        return PolicyValue(odds, odds.argmax(axis=1), np.full(len(odds), np.nan))

    def _answers(self, turn: ActInput) -> Iterator[Any]:
        group = turn.group
        for row, lane in enumerate(zip(turn.copies.tolist(), turn.seats.tolist(), strict=True)):
            if self.memory_size and not (turn.memory[row, 0] and lane in self._lives):
                self._lives[lane] = self._source()
            offered: dict[str, Callable[[], Any]] = {
                "observation": lambda: group.observations.read(turn.observations, row),  # noqa: B023
                "mask": lambda: _mask(turn, row),  # noqa: B023
                "legal": lambda: legal_actions(turn, row),  # noqa: B023
                "seat": lambda: lane[1],  # noqa: B023
                "rng": lambda: np.random.default_rng(turn.streams[row]),  # noqa: B023
                "action_space": lambda: group.action_space,
            }
            act = _act_of(self._lives[lane] if self.memory_size else self._source)
            values = {name: offered[kind]() for name, kind in self._wanted.items()}
            try:
                yield act(*(values.pop(name) for name in self._by_place), **values)
            except Exception as error:
                error.add_note(f"This came from the player {self._name}, in seat {lane[1]}.")
                raise

    def _odds(self, answer: Any, turn: ActInput, row: int) -> Array:
        form, legal = turn.group.actions, legal_actions(turn, row)
        odds, one = np.zeros(form.choices), form.zeros(1)
        for action, chance in answer.items() if _is_odds(answer, turn) else [(answer, 1)]:
            if not write_action(form, one[0, ...], action) or (chance and one[0] not in legal):
                raise illegal(self._name, action, turn, row)
            with contextlib.suppress(TypeError, ValueError):
                odds[one[0] - form.leaves[0].starts] = chance
        if not (odds.min() >= 0 and abs(odds.sum() - 1) < 1e-4):
            raise UsageError(
                f"The player {self._name} gave {brief(answer)}. A dict must give legal actions "
                "probabilities that add up to 1."
            )
        return np.asarray(odds / odds.sum())


def write_action(form: SpaceSpec, into: Array, action: Any) -> bool:
    """Copy in one action, and say whether it lay in the space."""
    try:
        form.write(into, action)
    except UsageError:
        return False
    for leaf, part in zip(form.leaves, form.parts(into), strict=True):
        space = leaf.space
        if isinstance(space, Box) and not ((space.low <= part) & (part <= space.high)).all():
            return False
    return not form.find_invalid(into[None])


def _is_odds(answer: Any, turn: ActInput) -> bool:
    return isinstance(answer, Mapping) and isinstance(turn.group.action_space, Discrete)


def _mask(turn: ActInput, row: int) -> Array | None:
    if turn.masks is not None:
        return np.array(turn.masks[row])
    return np.ones(width, bool) if (width := sum(turn.group.actions.choices)) else None


def _act_of(source: Any) -> Any:
    return getattr(source, "act", source)


def _lacks(function: Any) -> list[str]:
    """The arguments that `function` cannot do without."""
    with contextlib.suppress(ValueError):
        parameters = inspect.signature(function).parameters.values()
        spread = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
        return [p.name for p in parameters if p.default is p.empty and p.kind not in spread]
    return []


def _wanted_by(act: Any) -> dict[str, str]:
    """What to pass for each argument of `act`. The first may have any name."""
    wanted = {name: name for name in inspect.signature(act).parameters if name in _OFFERED}
    for place, name in enumerate(_lacks(act)):
        if name not in wanted:
            if place or "observation" in wanted:
                raise UsageError(
                    f"A player cannot be given `{name}`. It may ask for: {', '.join(_OFFERED)}."
                )
            wanted[name] = "observation"
    return wanted
