"""The protocol's calls. Their observations, masks and actions are checked later, by seat."""

from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, ConfigDict, Field, StrictBool, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from randori.serving.errors import RequestError
from randori.serving.limits import MAX_NUMBER, MAX_REWARD


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


_Count: TypeAlias = Annotated[int, Field(strict=True, ge=0, le=MAX_NUMBER), BeforeValidator(_whole)]
_Reward: TypeAlias = Annotated[float, Field(strict=True, ge=-MAX_REWARD, le=MAX_REWARD)]


# Dataclasses are quicker than models to build and to tell apart.
_RULES = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(config=_RULES, kw_only=True)
class Start:
    """Begin an episode: one life of one seat."""

    train: StrictBool | None = Field(
        None, description="False keeps it from the learner, if there is one."
    )
    seat: _Count | None = Field(None, description="By default the player's first.")
    greedy: StrictBool | None = Field(
        None, description="Take the best action. Not while it trains."
    )


@dataclass(config=_RULES, kw_only=True)
class Move:
    """A call within an episode."""

    step: _Count | None = Field(None, description="Repeat a number to repeat its reply.")
    reward: _Reward | None = Field(None, description="Added to that of the previous action.")


@dataclass(config=_RULES, kw_only=True)
class Act(Move):
    """Ask for an action."""

    observation: Any
    mask: Any = None


@dataclass(config=_RULES, kw_only=True)
class Log(Move):
    """Report an action that the caller chose. A learner imitates it."""

    observation: Any
    action: Any
    mask: Any = None


@dataclass(config=_RULES, kw_only=True)
class Reward(Move):
    """Add to the reward of the previous action."""

    reward: _Reward = Field()


@dataclass(config=_RULES, kw_only=True)
class End(Move):
    """Close an episode with its last observation."""

    observation: Any
    truncated: StrictBool | None = Field(
        None, description="True if it was cut short, as by a time limit."
    )


KINDS: dict[str, type[Start | Move]] = {
    each.__name__.lower(): each for each in (Start, Act, Log, Reward, End)
}
READERS = {name: TypeAdapter(kind) for name, kind in KINDS.items()}

Call: TypeAlias = tuple[str, Start | Move]  # An episode, which a start lacks, and a body.


def read_call(kind: str, episode: str, body: Any) -> Call:
    """The call of a route."""
    if not isinstance(body, dict):
        raise RequestError(422, "body", "it must be a JSON object.")
    try:
        return episode, READERS[kind].validator.validate_python(body)
    except ValidationError as error:
        raise RequestError.of(error) from None


def read_entry(entry: Any) -> Call | RequestError:
    """One call of a batch: the body of its own route, with its `call` and `episode`."""
    if not isinstance(entry, dict):
        return RequestError(422, "calls", "each must be a JSON object.")
    kind = entry.pop("call", None)
    if not isinstance(kind, str) or kind not in KINDS:
        return RequestError(422, "call", f"it must be one of {', '.join(KINDS)}.")
    if not isinstance(episode := "" if kind == "start" else entry.pop("episode", None), str):
        return RequestError(422, "episode", "it must be the text that a start gave.")
    try:
        return read_call(kind, episode, entry)
    except RequestError as refusal:
        return refusal
