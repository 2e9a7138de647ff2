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
_EDGE = 8.0  # The field reaches from -_EDGE to _EDGE. A move is 1.
_SIGHT_RANGE = 7.0
_SHOT_RANGE = 4.0
_FULL_HEALTH = 6  # A shot does 1 damage.
_RELOAD = 1  # Steps that a unit waits after a shot.

_X, _Y, _HEALTH, _COOLDOWN = range(4)  # A unit's state.
_UNIT_SIZE = 4  # The size of that state.
_SLOT_SIZE = 7  # Features that a unit observes of each other unit.
_MOVES = (0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)
_MOVE_NAMES = "wait", "forward", "back", "left", "right"
_FORWARD, _BACK, _LEFT, _RIGHT = range(1, 5)
_ATTACK = len(_MOVES)  # The first attack action.
_COMPONENTS = "damage", "kills", "win"
_DAMAGE, _KILLS, _WIN = range(3)


class Skirmish(CompiledTeams):
    """Two teams of units move and shoot, until one has none left.

    Blue has the first seats, and starts on the left. Red sees the field rotated 180°, so one policy
    suits both. The winners share a reward of 1, and the losers one of -1. docs/teams.md has the
    rules, the observations and the reward components.
    """

    frames_per_second = 4

    def __init__(
        self, copies: int, blue: int = 3, red: int = 3, max_episode_steps: int = 64
    ) -> None:
        self._blue = blue = whole_number("blue", blue, most=_MAX_UNITS)
        red = whole_number("red", red, most=_MAX_UNITS)
        seats = tuple(range(blue + red))
        max_team = max(blue, red)
        obs_space = Box(-1, 1, (_UNIT_SIZE + _SLOT_SIZE * (2 * max_team - 1),))
        env_spec = EnvSpec(
            (SeatGroup(seats, obs_space, Discrete(_ATTACK + max_team), masked=True),),
            names=(*(f"blue_{n}" for n in range(blue)), *(f"red_{n}" for n in range(red))),
            hidden=True,
            components=_COMPONENTS,
            shaping=(("damage", 1.0), ("kills", 0.5), ("win", 1.0)),
            teams=(seats[:blue], seats[blue:]),
            state_space=Box(-1, 1, (len(seats), _UNIT_SIZE)),
        )
        super().__init__(copies, env_spec, len(seats) * _UNIT_SIZE, max_episode_steps)
        self.units = self.states.reshape(copies, len(seats), _UNIT_SIZE)  # A view.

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
        """A script that approaches and attacks the nearest enemy, even one that it cannot see."""
        return _expert(self.units, self._blue, copies, seats)

    def text(self, copy: int, seat: int | None) -> str | None:
        """What `seat` observes, as text. A spectator has none, and uses `render`."""
        if seat is None:
            return None
        units = self.units[copy]
        facing = _facing(self._blue, seat)
        x, y, health, cooldown = units[seat]
        lines = [f"You are {self.layout.names[seat]}: health {health:g}, cooldown {cooldown:g}"]
        for other, (other_x, other_y, health, _) in enumerate(units):
            if other != seat and health and _distance(units, seat, other) <= _SIGHT_RANGE:
                forward, left = facing * (other_x - x), facing * (other_y - y)
                offset = f"{forward:+.1f} forward, {left:+.1f} left"
                lines.append(f"{self.layout.names[other]}: health {health:g}, {offset}")
        return "\n".join(lines)

    def action_name(self, copy: int, seat: int, action: int) -> str:
        enemy = "red" if seat < self._blue else "blue"
        return _MOVE_NAMES[action] if action < _ATTACK else f"attack {enemy}_{action - _ATTACK}"

    def render(self, copy: int) -> Array:
        image = canvas.Canvas((-_EDGE - 1, -_EDGE - 1), (_EDGE + 1, _EDGE + 1), 24)
        for start, end in ((-_EDGE, -_EDGE), (_EDGE, -_EDGE)), ((-_EDGE, _EDGE), (_EDGE, _EDGE)):
            image.line(start, end, 0.05, canvas.FAINT)
            image.line(start[::-1], end[::-1], 0.05, canvas.FAINT)
        for seat in np.argsort(self.units[copy, :, _HEALTH] > 0, kind="stable"):
            x, y, health, cooldown = self.units[copy, seat]
            colour = canvas.BLUE if seat < self._blue else canvas.RED
            image.disc((x, y), 0.4, colour if health else canvas.FAINT)
            if health:
                left, height = x - 0.5, y + 0.65
                image.line((left, height), (left + 1, height), 0.15, canvas.FAINT)
                image.line(
                    (left, height), (left + health / _FULL_HEALTH, height), 0.15, canvas.GREEN
                )
                image.disc((x, y), 0.15, "white" if cooldown else colour)
        return image.picture()


@kernel
def _facing(blue: int, seat: int) -> float:
    """The sign that turns field coordinates into the team's own. `blue` is Blue's size."""
    return 1.0 if seat < blue else -1.0


@kernel
def _team_ranges(blue: int, count: int, seat: int) -> tuple[int, int, int, int]:
    """The start and end of the seats of `seat`'s team, then those of the enemy team."""
    return (0, blue, blue, count) if seat < blue else (blue, count, 0, blue)


@kernel
def _distance(units: Array, one: int, other: int) -> float:
    return math.sqrt(
        (units[one, _X] - units[other, _X]) ** 2 + (units[one, _Y] - units[other, _Y]) ** 2
    )


@kernel
def _start(units: Array, blue: int, rng_states: Array, chosen: Array) -> None:
    for copy in range(len(units)):
        if not chosen[copy]:
            continue
        for seat in range(units.shape[1]):
            units[copy, seat, _X] = -_facing(blue, seat) * (4 + 2 * uniform(rng_states, copy))
            units[copy, seat, _Y] = 6 * uniform(rng_states, copy) - 3
            units[copy, seat, _HEALTH] = _FULL_HEALTH
            units[copy, seat, _COOLDOWN] = 0


@kernel
def _advance(
    all_units: Array,
    blue: int,
    rng_states: Array,
    alive: Array,
    actions: Array,
    rewards: Array,
    components: Array,
    terminated: Array,
) -> None:
    """Step every copy. Units act in a random order, and one that dies first does nothing."""
    count = all_units.shape[1]
    order = np.zeros(count, np.int64)
    for copy in range(len(all_units)):
        units = all_units[copy]
        # Shuffle the seats (inside-out Fisher-Yates), and let each act.
        for seat in range(count):
            index = int(uniform(rng_states, copy) * (seat + 1))
            order[seat], order[index] = order[index], seat
        for index in range(count):
            seat = order[index]
            if alive[copy, seat] and units[seat, _HEALTH] > 0:
                _act(units, blue, seat, actions[copy, seat], components[copy])
        # The episode ends when a team has no health left. Each team shares its reward.
        survives = units[:blue, _HEALTH].sum() > 0, units[blue:, _HEALTH].sum() > 0
        over = alive[copy].any() and not (survives[0] and survives[1])
        for seat in range(count):
            terminated[copy, seat] = alive[copy, seat] and (over or units[seat, _HEALTH] == 0)
            if over:
                first, end, _, _ = _team_ranges(blue, count, seat)
                won = survives[int(seat >= blue)]
                rewards[copy, seat] = (1 if won else -1) / (end - first)
                components[copy, seat, _WIN] = won / (end - first)


@kernel
def _act(units: Array, blue: int, seat: int, action: int, components: Array) -> None:
    """Apply one unit's move or attack, and credit any damage to its whole team."""
    units[seat, _COOLDOWN] = max(units[seat, _COOLDOWN] - 1, 0)
    if action < _ATTACK:
        for axis in range(2):
            position = units[seat, axis] + _facing(blue, seat) * _MOVES[action][axis]
            units[seat, axis] = min(max(position, -_EDGE), _EDGE)
        return
    first, end, first_enemy, end_enemy = _team_ranges(blue, len(units), seat)
    target = first_enemy + action - _ATTACK
    if target < end_enemy and units[target, _HEALTH] > 0:
        units[target, _HEALTH] -= 1
        units[seat, _COOLDOWN] = _RELOAD
        # Scaled so that destroying every enemy gives the team 1 of each component.
        share = 1 / ((end - first) * (end_enemy - first_enemy))
        for ally in range(first, end):
            components[ally, _DAMAGE] += share / _FULL_HEALTH
            if units[target, _HEALTH] == 0:
                components[ally, _KILLS] += share


@kernel
def _observe(
    all_units: Array, blue: int, chosen: Array, observations: Array, masks: Array, states: Array
) -> None:
    """Write the observations, action masks and global states of the `chosen` copies.

    An observation is the unit's own state, then a slot for each enemy, then one for each ally.
    """
    count = all_units.shape[1]
    max_team = masks.shape[2] - _ATTACK
    for copy in range(len(all_units)):
        if not chosen[copy]:
            continue
        units = all_units[copy]
        for seat in range(count):
            obs, mask, state = observations[copy, seat], masks[copy, seat], states[copy, seat]
            obs[:] = 0
            mask[:] = False
            state[:] = 0
            if units[seat, _HEALTH] == 0:
                continue
            facing = _facing(blue, seat)
            _write_features(units[seat], 1.0, state)
            _write_features(units[seat], facing, obs)
            # A move is legal if it stays on the field.
            for move in range(_ATTACK):
                x = units[seat, _X] + facing * _MOVES[move][0]
                y = units[seat, _Y] + facing * _MOVES[move][1]
                mask[move] = max(abs(x), abs(y)) <= _EDGE
            # Fill the slot of each visible unit. An enemy within range can be attacked.
            first, _, first_enemy, end_enemy = _team_ranges(blue, count, seat)
            for other in range(count):
                distance = _distance(units, seat, other)
                if other == seat or units[other, _HEALTH] == 0 or distance > _SIGHT_RANGE:
                    continue
                if first_enemy <= other < end_enemy:
                    slot = other - first_enemy
                    mask[_ATTACK + slot] = distance <= _SHOT_RANGE and units[seat, _COOLDOWN] == 0
                else:
                    slot = max_team + other - first
                    if other > seat:  # The unit has no slot for itself.
                        slot -= 1
                features = obs[_UNIT_SIZE + slot * _SLOT_SIZE :]
                _write_features(units[other], facing, features)
                # Its position is relative to the observer.
                for axis in range(2):
                    features[axis] = (
                        facing * (units[other, axis] - units[seat, axis]) / _SIGHT_RANGE
                    )
                features[4] = distance / _SIGHT_RANGE
                features[5] = distance <= _SHOT_RANGE
                features[6] = 1  # It is visible.


@kernel
def _write_features(unit: Array, facing: float, out: Array) -> None:
    """Write a unit's state, scaled to [-1, 1]."""
    out[_X], out[_Y] = facing * unit[_X] / _EDGE, facing * unit[_Y] / _EDGE
    out[_HEALTH], out[_COOLDOWN] = unit[_HEALTH] / _FULL_HEALTH, unit[_COOLDOWN] / _RELOAD


@kernel
def _expert(all_units: Array, blue: int, copies: Array, seats: Array) -> Array:
    actions = np.zeros(len(seats), np.int64)
    for row in range(len(seats)):
        units = all_units[copies[row]]
        seat = seats[row]
        _, _, first, end = _team_ranges(blue, len(units), seat)
        nearest, min_distance = first, np.inf
        for enemy in range(first, end):
            if units[enemy, _HEALTH] > 0 and _distance(units, seat, enemy) < min_distance:
                nearest, min_distance = enemy, _distance(units, seat, enemy)
        forward = _facing(blue, seat) * (units[nearest, _X] - units[seat, _X])
        left = _facing(blue, seat) * (units[nearest, _Y] - units[seat, _Y])
        if min_distance > _SHOT_RANGE:
            # Approach along the axis with the larger gap.
            if abs(forward) >= abs(left):
                actions[row] = _BACK if forward < 0 else _FORWARD
            else:
                actions[row] = _RIGHT if left < 0 else _LEFT
        elif units[seat, _COOLDOWN] == 0:
            actions[row] = _ATTACK + nearest - first
    return actions
