"""Combat between two small teams, in the spirit of the StarCraft multi-agent challenge."""

import math

import numpy as np
from gymnasium.spaces import Box, Discrete

from randori.base.errors import whole_number
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.builtin import canvas
from randori.envs.compiled_teams import CompiledTeams
from randori.envs.env import EnvSpec, SeatGroup, Step
from randori.maths.rng import uniform

_MAX_UNITS = 32
_EDGE, _SIGHT, _RANGE = 8.0, 7.0, 4.0  # The field reaches from -_EDGE to _EDGE. A move is 1.
_FULL_HEALTH, _RELOAD = 6, 1  # A shot takes 1, and its unit then waits so many steps.

_X, _Y, _HEALTH, _COOLDOWN = range(4)  # A unit's state.
_UNIT, _SIGHTING = 4, 7  # Numbers for the unit itself, and for each other one.
_MOVES = (0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)
_NAMES = "wait", "forward", "back", "left", "right"
_ATTACK = len(_MOVES)
_COMPONENTS = "damage", "kills", "win"
_DAMAGE, _KILLS, _WIN = range(3)


class Skirmish(CompiledTeams):
    """Two teams of units move and shoot, until one has none left.

    Blue has the first seats, and starts on the left. Red sees the field turned round, so one policy
    suits both. The winners share a reward of 1, and the losers one of -1. docs/teams.md has the
    rules, the observations and the reward components.
    """

    frames_per_second = 4

    def __init__(
        self, copies: int, blue: int = 3, red: int = 3, max_episode_steps: int = 64
    ) -> None:
        self._blue = blue = whole_number("blue", blue, most=_MAX_UNITS)
        red = whole_number("red", red, most=_MAX_UNITS)
        seats, most = tuple(range(blue + red)), max(blue, red)
        seen = Box(-1, 1, (_UNIT + _SIGHTING * (2 * most - 1),))
        env_spec = EnvSpec(
            (SeatGroup(seats, seen, Discrete(_ATTACK + most), masked=True),),
            names=(*(f"blue_{n}" for n in range(blue)), *(f"red_{n}" for n in range(red))),
            hidden=True,
            components=_COMPONENTS,
            teams=(seats[:blue], seats[blue:]),
            state_space=Box(-1, 1, (len(seats), _UNIT)),
        )
        super().__init__(copies, env_spec, len(seats) * _UNIT, max_episode_steps)
        self.units = self.states.reshape(copies, len(seats), _UNIT)  # A view.

    def start(self, chosen: Array) -> None:
        _start(self.units, self._blue, self.streams, chosen)

    def advance(self, actions: Array, step: Step) -> None:
        outcome = step.rewards, step.components, step.terminated
        _advance(self.units, self._blue, self.streams, step.alive, actions, *outcome)

    def observe(
        self, chosen: Array, observations: Array, masks: Array | None, states: Array | None
    ) -> None:
        assert masks is not None
        assert states is not None
        _observe(self.units, self._blue, chosen, observations, masks, states)

    def expert(self, copies: Array, seats: Array) -> Array:
        """Attacks the nearest enemy, and walks towards it if need be, even from out of sight."""
        return _expert(self.units, self._blue, copies, seats)

    def text(self, copy: int, seat: int | None) -> str | None:
        """A seat's own view. An onlooker gets the picture."""
        if seat is None:
            return None
        units, turn = self.units[copy], _facing(self._blue, seat)
        x, y, health, cooldown = units[seat]
        lines = [f"You are {self.layout.names[seat]}: health {health:g}, cooldown {cooldown:g}"]
        for other, (there_x, there_y, health, _) in enumerate(units):
            if other != seat and health and _distance(units, seat, other) <= _SIGHT:
                place = f"{turn * (there_x - x):+.1f} forward, {turn * (there_y - y):+.1f} left"
                lines.append(f"{self.layout.names[other]}: health {health:g}, {place}")
        return "\n".join(lines)

    def action_name(self, copy: int, seat: int, action: int) -> str:
        enemy = "red" if seat < self._blue else "blue"
        return _NAMES[action] if action < _ATTACK else f"attack {enemy}_{action - _ATTACK}"

    def render(self, copy: int) -> Array:
        page = canvas.Canvas((-_EDGE - 1, -_EDGE - 1), (_EDGE + 1, _EDGE + 1), 24)
        for start, end in ((-_EDGE, -_EDGE), (_EDGE, -_EDGE)), ((-_EDGE, _EDGE), (_EDGE, _EDGE)):
            page.line(start, end, 0.05, canvas.FAINT)
            page.line(start[::-1], end[::-1], 0.05, canvas.FAINT)
        for seat in np.argsort(self.units[copy, :, _HEALTH] > 0, kind="stable"):
            x, y, health, cooldown = self.units[copy, seat]
            colour = canvas.BLUE if seat < self._blue else canvas.RED
            page.disc((x, y), 0.4, colour if health else canvas.FAINT)
            if health:
                left, height = x - 0.5, y + 0.65
                page.line((left, height), (left + 1, height), 0.15, canvas.FAINT)
                page.line(
                    (left, height), (left + health / _FULL_HEALTH, height), 0.15, canvas.GREEN
                )
                page.disc((x, y), 0.15, "white" if cooldown else colour)
        return page.picture()


@kernel
def _facing(blue: int, seat: int) -> float:
    return 1.0 if seat < blue else -1.0


@kernel
def _sides(blue: int, count: int, seat: int) -> tuple[int, int, int, int]:
    """Where the seats of its own team begin and end, and then those of the enemy."""
    return (0, blue, blue, count) if seat < blue else (blue, count, 0, blue)


@kernel
def _distance(units: Array, one: int, other: int) -> float:
    return math.sqrt(
        (units[one, _X] - units[other, _X]) ** 2 + (units[one, _Y] - units[other, _Y]) ** 2
    )


@kernel
def _start(units: Array, blue: int, rng_states: Array, chosen: Array) -> None:
    for copy in range(len(units)):
        for seat in range(units.shape[1] * chosen[copy]):
            units[copy, seat, _X] = -_facing(blue, seat) * (4 + 2 * uniform(rng_states, copy))
            units[copy, seat, _Y] = 6 * uniform(rng_states, copy) - 3
            units[copy, seat, _HEALTH], units[copy, seat, _COOLDOWN] = _FULL_HEALTH, 0


@kernel
def _advance(
    fields: Array,
    blue: int,
    rng_states: Array,
    alive: Array,
    actions: Array,
    rewards: Array,
    components: Array,
    terminated: Array,
) -> None:
    """Units act in a random order, and one that falls before its turn does nothing."""
    count = fields.shape[1]
    order = np.zeros(count, np.int64)
    for copy in range(len(fields)):
        units = fields[copy]
        for seat in range(count):
            place = int(uniform(rng_states, copy) * (seat + 1))
            order[seat], order[place] = order[place], seat
        for place in range(count):
            seat = order[place]
            if alive[copy, seat] and units[seat, _HEALTH] > 0:
                _act(units, blue, seat, actions[copy, seat], components[copy])
        standing = units[:blue, _HEALTH].sum() > 0, units[blue:, _HEALTH].sum() > 0
        over = alive[copy].any() and not (standing[0] and standing[1])
        for seat in range(count):
            terminated[copy, seat] = alive[copy, seat] and (over or units[seat, _HEALTH] == 0)
            if over:
                first, end, _, _ = _sides(blue, count, seat)
                won = standing[int(seat >= blue)]
                rewards[copy, seat] = (1 if won else -1) / (end - first)
                components[copy, seat, _WIN] = won / (end - first)


@kernel
def _act(units: Array, blue: int, seat: int, action: int, components: Array) -> None:
    units[seat, _COOLDOWN] = max(units[seat, _COOLDOWN] - 1, 0)
    if action < _ATTACK:
        for axis in range(2):
            there = units[seat, axis] + _facing(blue, seat) * _MOVES[action][axis]
            units[seat, axis] = min(max(there, -_EDGE), _EDGE)
        return
    first, end, first_enemy, end_enemy = _sides(blue, len(units), seat)
    target = first_enemy + action - _ATTACK
    if target < end_enemy and units[target, _HEALTH] > 0:
        units[target, _HEALTH] -= 1
        units[seat, _COOLDOWN] = _RELOAD
        share = 1 / ((end - first) * (end_enemy - first_enemy))
        for ally in range(first, end):
            components[ally, _DAMAGE] += share / _FULL_HEALTH
            components[ally, _KILLS] += share * (units[target, _HEALTH] == 0)


@kernel
def _observe(
    fields: Array, blue: int, chosen: Array, observations: Array, masks: Array, states: Array
) -> None:
    count, most = fields.shape[1], masks.shape[2] - _ATTACK
    for copy in range(len(fields)):
        units = fields[copy]
        for seat in range(count * chosen[copy]):
            seen, legal, state = observations[copy, seat], masks[copy, seat], states[copy, seat]
            seen[:], legal[:], state[:] = 0, False, 0
            if units[seat, _HEALTH] == 0:
                continue
            turn = _facing(blue, seat)
            _describe(units[seat], 1.0, state)
            _describe(units[seat], turn, seen)
            for move in range(_ATTACK):
                x, y = (
                    units[seat, _X] + turn * _MOVES[move][0],
                    units[seat, _Y] + turn * _MOVES[move][1],
                )
                legal[move] = max(abs(x), abs(y)) <= _EDGE
            first, _, first_enemy, end_enemy = _sides(blue, count, seat)
            for other in range(count):
                distance = _distance(units, seat, other)
                if other == seat or units[other, _HEALTH] == 0 or distance > _SIGHT:
                    continue
                if first_enemy <= other < end_enemy:
                    place = other - first_enemy
                    legal[_ATTACK + place] = distance <= _RANGE and units[seat, _COOLDOWN] == 0
                else:
                    place = most + other - first - (other > seat)
                sighting = seen[_UNIT + place * _SIGHTING :]
                _describe(units[other], turn, sighting)
                for axis in range(2):
                    sighting[axis] = turn * (units[other, axis] - units[seat, axis]) / _SIGHT
                sighting[4], sighting[5], sighting[6] = distance / _SIGHT, distance <= _RANGE, 1


@kernel
def _describe(unit: Array, turn: float, into: Array) -> None:
    into[_X], into[_Y] = turn * unit[_X] / _EDGE, turn * unit[_Y] / _EDGE
    into[_HEALTH], into[_COOLDOWN] = unit[_HEALTH] / _FULL_HEALTH, unit[_COOLDOWN] / _RELOAD


@kernel
def _expert(fields: Array, blue: int, copies: Array, seats: Array) -> Array:
    actions = np.zeros(len(seats), np.int64)
    for row in range(len(seats)):
        units, seat = fields[copies[row]], seats[row]
        _, _, first, end = _sides(blue, len(units), seat)
        nearest, min_distance = first, np.inf
        for enemy in range(first, end):
            if units[enemy, _HEALTH] > 0 and _distance(units, seat, enemy) < min_distance:
                nearest, min_distance = enemy, _distance(units, seat, enemy)
        forward = _facing(blue, seat) * (units[nearest, _X] - units[seat, _X])
        left = _facing(blue, seat) * (units[nearest, _Y] - units[seat, _Y])
        if min_distance > _RANGE:
            actions[row] = 1 + (forward < 0) if abs(forward) >= abs(left) else 3 + (left < 0)
        elif units[seat, _COOLDOWN] == 0:
            actions[row] = _ATTACK + nearest - first
    return actions
