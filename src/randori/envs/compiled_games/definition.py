"""A compiled game's state, constants and methods, found by reading its class.

A position is one NumPy record. Its first field holds the game's attributes, and is named by a
digest of the rules. So a record's type says which game it is of: Numba compiles each kernel once
for each game, and the cache on disk never gives the code of rules that have since been edited.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from randori.base.errors import BrokenEnvError, brief, whole_number
from randori.base.kernel_cache import digest_of, names_in
from randori.base.types import Array
from randori.envs.adapters.python_games import MAX_SEATS
from randori.envs.chance import CHANCE_SIZE
from randori.envs.compiled_games import lowering
from randori.envs.compiled_games.game import CompiledGame
from randori.envs.compiled_games.lowering import KernelRng

MAX_STATE_BYTES = 2**20
_PARAMETERS = {
    "reset": ["self"],
    "step": ["self", "action", "rewards"],
    "legal_actions": ["self", "mask"],
    "to_move": ["self"],
    "observe": ["self", "observation"],
}
_READERS = "legal_actions", "to_move", "observe"  # The rules that must not change a position.


class Definition:
    """All that is needed to compile and play `game`, which is itself never changed."""

    def __init__(self, game: CompiledGame) -> None:
        self.game, self.name = game, type(game).__name__
        self._check_parameters()
        if not hasattr(game, "actions"):
            raise BrokenEnvError(f"{self.name} needs `actions`: how many actions the game has.")
        self.actions = whole_number(f"{self.name}.actions", game.actions, most=1_000_000)
        self.seats = whole_number(f"{self.name}.seats", game.seats, most=MAX_SEATS)
        self.observation_space = self._observation_space()
        self.return_range = self._return_range()

        class Resetting(type(game)):  # type: ignore[misc]
            def __setattr__(self, name: str, value: Any) -> None:
                self.__dict__[name] = value
                self._assigned.add(name)

        self._resetting = Resetting
        rng = np.random.default_rng(0)
        first = self._after_reset(rng)
        self.has_random_start = (
            rng.bit_generator.state != np.random.default_rng(0).bit_generator.state
        )
        self.has_random_start |= rng.bit_generator.seed_seq.n_children_spawned > 0  # type: ignore[attr-defined]
        # Numba's records cannot hold arrays of bools, so those are kept as bytes.
        self.bool_arrays = {name for name, a in first.items() if a.dtype == bool and a.shape}
        self.state = self._state_type(first)
        self.attributes: dict[str, np.dtype] = {name: self.state[name] for name in first}

        self.methods = self._methods_from("step", *_READERS)
        self.names = {name for each in self.methods.values() for name in names_in(each.__code__)}
        self.has_chance = "rng" in self.names
        self.constants = self._constants()
        self._check_assignments()

        rules = tuple(self.methods.items()), tuple(self.constants.items())
        layout = str(self.state), frozenset(self.bool_arrays)
        self.key = f"game_{digest_of((rules, layout, lowering.PARTS))}"
        self.record = np.dtype(
            [
                (self.key, self.state),
                ("mover", np.int64),
                ("rewards", np.float64, (self.seats,)),  # Of the last move.
                ("returns", np.float64, (self.seats,)),
                ("chance", np.float64, (CHANCE_SIZE,)),  # Of the last move.
                ("mask", np.uint8, (self.actions,)),
            ],
            align=True,
        )
        fields = {name: _field(self.key, name, first[name].dtype) for name in first}
        self._viewing = type(self.name, (type(game),), fields)
        lowering.register(self.key, self)
        self._check_repeatable()

    def view(self, record: Any) -> Any:
        """The game as a Python object whose attributes are those in the position `record`."""
        game: Any = object.__new__(self._viewing)
        vars(game).update(
            vars(self.game) | self.constants, _record=record, rng=KernelRng(record["chance"])
        )
        game.legal_mask_ = record["mask"].view(bool)
        return game

    def starts(self, seeds: Array) -> Array:
        """The game's attributes [game] after a `reset` from each of `seeds` [game]."""
        states = np.zeros(len(seeds), self.state)
        for state, seed in zip(states, seeds.tolist(), strict=True):
            values = self._after_reset(np.random.default_rng(seed))
            for name in values.keys() | self.attributes.keys():
                if not _fits(values.get(name), self.attributes.get(name)):
                    raise BrokenEnvError(
                        f"{self.name}.reset() must set the same attributes each time, with the "
                        f"same types and shapes, and `{name}` varies."
                    )
                state[name] = values[name]
        return states

    def _after_reset(self, rng: np.random.Generator) -> dict[str, Array]:
        """The attributes that `reset` sets, by name."""
        game: Any = object.__new__(self._resetting)
        vars(game).update(vars(self.game), rng=rng, _assigned=set())
        game.reset()
        values = {name: _as_numbers(getattr(game, name)) for name in sorted(game._assigned)}
        for name, value in values.items():
            if value is None or value.size == 0:
                raise BrokenEnvError(
                    f"{self.name}.reset() sets `{name}` to {brief(getattr(game, name))}. A "
                    "compiled game's position holds only numbers, and arrays of a fixed shape."
                )
        return values  # type: ignore[return-value]

    def _state_type(self, values: dict[str, Array]) -> np.dtype:
        fields = [
            (name, np.uint8 if name in self.bool_arrays else value.dtype, value.shape)
            for name, value in values.items()
        ]
        state = np.dtype(fields, align=True)
        if not 0 < state.itemsize <= MAX_STATE_BYTES:
            raise BrokenEnvError(
                f"{self.name}.reset() must set the attributes that moves change, from 1 to "
                f"{MAX_STATE_BYTES:,} bytes of them, not {state.itemsize:,}. Set tables that never "
                "change in __init__."
            )
        return state

    def _methods_from(self, *entries: str) -> dict[str, FunctionType]:
        """These methods, and all that they may call."""
        methods: dict[str, FunctionType] = {}
        waiting = list(entries)
        while waiting:
            name = waiting.pop()
            member = inspect.getattr_static(type(self.game), name, None)
            member = getattr(member, "py_func", member)  # It may be marked as a `kernel`.
            if isinstance(member, FunctionType) and name not in methods:
                methods[name] = member
                waiting += names_in(member.__code__)
        return methods

    def _constants(self) -> dict[str, Any]:
        """The attributes, outside the position, that the compiled methods may read."""
        constants: dict[str, Any] = {
            "return_range": self.return_range,
            "observation_shape_": self.observation_space.shape,
        }
        for name in sorted(self.names - {*self.attributes, "return_range"}):
            value = inspect.getattr_static(self.game, name, None)
            numbers = _as_numbers(value)
            if numbers is not None:
                is_array = isinstance(value, list | range | np.ndarray)
                constants[name] = numbers.copy(order="C") if is_array else value
        return constants

    def _observation_space(self) -> Box:
        game = self.game
        shape = getattr(game, "observation_shape", None)
        if game.observation_space is None and isinstance(shape, int | tuple | list) and shape:
            what = f"A size in {self.name}.observation_shape"
            return Box(-np.inf, np.inf, [whole_number(what, n) for n in np.ravel(shape).tolist()])
        if not (isinstance(game.observation_space, Box) and game.observation_space.shape):
            raise BrokenEnvError(
                f"{self.name} needs an `observation_shape`, such as (2, 6, 7), or else an "
                "`observation_space` that is a Box."
            )
        return game.observation_space

    def _return_range(self) -> tuple[float, float]:
        bounds = _as_numbers(self.game.return_range)
        if bounds is None or bounds.shape != (2,) or not bounds[0] <= bounds[1]:
            raise BrokenEnvError(
                f"{self.name}.return_range must be the least and the most that a seat can be paid, "
                f"such as (-1, 1), not {brief(self.game.return_range)}."
            )
        return float(bounds[0]), float(bounds[1])

    def _check_parameters(self) -> None:
        for name, wanted in _PARAMETERS.items():
            try:
                inspect.signature(getattr(type(self.game), name)).bind(*wanted)
            except TypeError:
                raise BrokenEnvError(
                    f"In a CompiledGame, {self.name}.{name} must take ({', '.join(wanted)})."
                ) from None

    def _check_assignments(self) -> None:
        """Refuse what would mean one thing in Python and another in a kernel."""
        readers = self._methods_from(*_READERS)
        for method, function in self.methods.items():
            where = f"{self.name}.{method}()"
            assigned = list(_assigned_in(function.__code__))
            if method in readers and (assigned or "rng" in names_in(function.__code__)):
                what = f"assigns `{assigned[0]}`" if assigned else "uses `rng`"
                raise BrokenEnvError(
                    f"{where} {what}, but only step() may change the position or draw at random."
                )
            for name in assigned:
                if name not in self.attributes:
                    raise BrokenEnvError(
                        f"{where} assigns `{name}`, which reset() does not set. Set it there, so "
                        "that it is part of the position."
                    )
                if self.attributes[name].shape:
                    raise BrokenEnvError(
                        f"{where} replaces the array `{name}`. Change it in place, as in "
                        f"`self.{name}[:] = ...`."
                    )

    def _check_repeatable(self) -> None:
        self.starts(np.arange(8, dtype=np.uint64))  # Their types and shapes must agree.
        if len({each.tobytes() for each in self.starts(np.zeros(8, np.uint64))}) > 1:
            raise BrokenEnvError(
                f"The same seed gave different starts of {self.name}. In reset(), draw only from "
                "self.rng, and keep nothing from the game before."
            )
        for name, value in self._constants().items():
            if digest_of(value) != digest_of(self.constants[name]):
                raise BrokenEnvError(
                    f"{self.name}.reset() changes `{name}` in place. Assign it there, so that it "
                    "is part of the position."
                )


def _as_numbers(value: Any) -> Array | None:
    """`value` as an array, if it is numbers of a kind that kernels have."""
    try:
        numbers = np.asarray(value)
    except ValueError:  # It is ragged.
        return None
    return numbers if numbers.dtype.kind in "biuf" and numbers.dtype != np.float16 else None


def _fits(value: Array | None, field: np.dtype | None) -> bool:
    """Whether `value` can be kept in a record's `field` without loss."""
    if value is None or field is None:
        return False
    return value.shape == field.shape and np.can_cast(value.dtype, field.base)


def _assigned_in(code: CodeType) -> Iterator[str]:
    """The attributes that `code`, or any function within it, assigns."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_ATTR":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _assigned_in(instruction.argval)


def _field(key: str, name: str, dtype: np.dtype) -> property:
    """The attribute `name` of a game's `view`."""

    def read(game: Any) -> Any:
        value = game._record[key][name]
        return value.view(dtype) if value.shape else value.item()

    def write(game: Any, value: Any) -> None:
        game._record[key][name] = value

    return property(read, write)
