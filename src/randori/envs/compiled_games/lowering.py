"""The Numba type of a compiled game's `self`.

It is a pointer to a position's record. An attribute is a field of the record or a constant that is
compiled in, and a method is compiled where it is first called.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
from numba import types
from numba.core.errors import NumbaError, TypingError
from numba.core.imputils import lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr
from numba.extending import intrinsic, models, register_model

from randori.base.errors import BrokenEnvError
from randori.base.kernels import kernel_form, share_methods
from randori.envs.chance import Chance, pick, pick_real, pick_weighted

_MAX_REASON = 300  # Characters of Numba's message.
_OPTIONS = {"boundscheck": True, "error_model": "python", "_nrt": True, "forceinline": True}
_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # Only kernels call methods.
_RESULTS = {
    "step": ((types.Boolean, types.Integer), "always return whether the game is over"),
    "to_move": ((types.Boolean, types.Integer), "always return a whole number"),
    "legal_actions": (types.NoneType, "write into `mask`, and return nothing"),
    "observe": (types.NoneType, "write into `observation`, and return nothing"),
}
_ADVICE = {  # By a part of Numba's message.
    "readonly array": "An array that moves change must be set in reset().",
    "re-entrant": "A method cannot call itself. Use a loop.",
    "KernelRng": "In step(), `rng` has integers(low, high), choice(n, p) and random().",
}

_definitions: dict[str, Any] = {}  # Each `Definition` in this process, by its key.


class KernelRng(NamedTuple):
    """The `rng` of a compiled `step`: a few methods of NumPy's, which follow the move's draw."""

    chance: Chance

    def integers(self, low: int, high: int | None = None) -> int:
        """A whole number from `low` to `high` - 1, or with no `high` from 0 to `low` - 1."""
        first, count = (0, low) if high is None else (low, high - low)
        if count < 1:
            raise ValueError("rng.integers() was given an empty range")
        return first + pick(self.chance, count)

    def random(self) -> float:
        """A number from [0, 1)."""
        return pick_real(self.chance)

    def choice(self, count: int, p: Sequence[float]) -> int:
        """A whole number below `count`, with a probability in proportion to its entry in `p`."""
        total = 0.0
        for weight in p:
            total += weight if weight >= 0 else -float("inf")
        if len(p) != count or not total > 0:
            raise ValueError("rng.choice(n, p) needs n probabilities")
        return pick_weighted(self.chance, p)


share_methods(KernelRng, "integers", "random", "choice", forceinline=True)


def game_at(record: Any) -> Any:
    """The game whose attributes are those in the position `record`, in Python or in a kernel.

    It also has the position's mask, as bools, in `legal_mask_`.
    """
    return _definitions[record.dtype.names[0]].view(record)


def register(key: str, definition: Any) -> None:
    """Let kernels play the game whose records begin with the field `key`."""
    _definitions.setdefault(key, definition)


def compile_error(name: str, error: NumbaError) -> BrokenEnvError:
    """The innermost cause in Numba's long message, and its line."""
    plain = re.sub(r"\x1b\[\d+m", "", str(error))
    for method, (_, rule) in _RESULTS.items():
        if f"{method}() must {rule}" in plain:
            return BrokenEnvError(f"{name}.{method}() must {rule}.")
    before_cause = r"(?:Failed in nopython mode pipeline.*|raised a specific error:)\n"
    cause = re.split(before_cause, plain)[-1]
    lines = [line.strip() for line in cause.splitlines() if line.strip()]
    reason = " ".join(lines[:2] if lines[0].endswith(":") else lines[:1])
    reason = re.sub(r"Function\(<(?:built-in )?function (\w+).*?>\)", r"\1", reason)
    reason = re.sub(r"^(Typing|NumbaType)Error: ", "", reason)
    reason = re.sub(r"Game\(\w+\)", name, reason)[:_MAX_REASON].rstrip(".")
    place = re.search(r'File "(.*)", line (\d+)', cause)
    where = f" at {place[1]}, line {place[2]}" if place else ""
    advice = "Rules can use numbers, arrays, the game's own methods and `@kernel` functions."
    advice = next((each for sign, each in _ADVICE.items() if sign in reason), advice)
    return BrokenEnvError(f"{name} does not compile{where}: {reason}. {advice}")


class GameType(types.Type):  # type: ignore[misc]
    """The type of `self` in the game whose positions have the Numba type `record`."""

    def __init__(self, record: Any) -> None:
        self.record = record
        self.field = min(record.fields, key=record.offset)
        self.state = record.typeof(self.field)
        super().__init__(f"Game({self.field})")

    @property
    def definition(self) -> Any:
        return _definitions[self.field]


register_model(GameType)(models.OpaqueModel)


@intrinsic  # type: ignore[untyped-decorator]
def _as_game(_: Any, record: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return GameType(record)(record), generate


@kernel_form(game_at)
def _game_at(record: Any) -> Any:
    return lambda record: _as_game(record)


def _attribute_type(game: GameType, name: str) -> Any:
    if name == "legal_mask_":
        return types.Array(types.boolean, 1, "C")
    if name in game.definition.bool_arrays:
        return types.Array(types.boolean, game.state.typeof(name).ndim, "C")
    if name in game.state.fields:
        return _as_plain_array(game.state.typeof(name))
    if name in game.definition.constants:
        constant = numba.typeof(game.definition.constants[name])
        return _read_only(constant)
    if name == "rng" and game.definition.has_chance:
        return types.NamedUniTuple(_as_plain_array(game.record.typeof("chance")), 1, KernelRng)
    return None


def _as_plain_array(field: Any) -> Any:
    is_array = isinstance(field, types.NestedArray)
    return types.Array(field.dtype, field.ndim, "C") if is_array else field


def _read_only(constant: Any) -> Any:
    return constant.copy(readonly=True) if isinstance(constant, types.Array) else constant


@functools.cache
def _method_type(game: GameType, name: str) -> Any:
    """The type of `self.name`. A call of it is a call of the compiled function, with `self`."""
    compiled = numba.njit(**_OPTIONS, **_WRAPPERS)(game.definition.methods[name])

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = name

        def generic(self, arguments: Any, named: Any) -> Any:
            function = types.Dispatcher(compiled)
            signature = function.get_call_type(self.context, (game, *arguments), named)
            kinds, rule = _RESULTS.get(name, (types.Type, ""))
            if not isinstance(signature.return_type, kinds):
                raise TypingError(f"{name}() must {rule}")
            return signature.as_method()

    class Method(types.BoundFunction):  # type: ignore[misc]
        def get_impl_key(self, signature: Any) -> Any:
            return types.Dispatcher(compiled).get_impl_key(signature)

    register_model(Method)(lambda manager, _: manager.lookup(game))
    return Method(Template, game)


@infer_getattr
class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = GameType

    def generic_resolve(self, game: GameType, name: str) -> Any:
        if (found := _attribute_type(game, name)) is not None:
            return found
        if name not in game.definition.methods:
            raise TypingError(f"`self.{name}` is not a number, an array or a plain method")
        return _method_type(game, name)


def _read(context: Any, builder: Any, game: GameType, pointer: Any, name: str) -> Any:
    def field(record: Any, name: str) -> Any:
        # The game's attributes are at the start of the position, so both have this address.
        address = builder.bitcast(pointer, context.get_value_type(record))
        return context.get_getattr(record, name)(context, builder, record, address, name)

    kind = _attribute_type(game, name)
    if name in game.state.fields:
        return field(game.state, name)
    if name == "legal_mask_":
        return field(game.record, "mask")
    if name == "rng":
        return context.make_tuple(builder, kind, [field(game.record, "chance")])
    return context.get_constant_generic(builder, kind, game.definition.constants[name])


def _write(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> Any:
    (game, kind), (pointer, value) = signature.args, arguments
    if getattr(value, "opname", None) in ("fptosi", "fptoui"):  # Numba has just truncated it.
        raise TypingError(f"`self.{name}` is given a float, but reset() makes it a whole number")
    address = builder.bitcast(pointer, context.get_value_type(game.state))
    write = context.get_setattr(name, types.void(game.state, kind))
    return write(builder, (address, value))


lower_getattr_generic(GameType)(_read)
lower_setattr_generic(GameType)(_write)

# What goes into a game's compiled code from this file, for its digest.
PARTS = _read, _write, KernelRng, str(_OPTIONS)
