"""The messages of the serving protocol: the calls that a client makes, and the error reply.

Observations, masks and actions depend on the episode's seat, so `json_codec` checks them later.
"""

from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, ConfigDict, Field, StrictBool, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from randori.agents.options import MAX_TEMPERATURE, PlayerOptions
from randori.base.errors import UsageError, brief
from randori.base.types import State
from randori.serving.limits import MAX_MOVES, MAX_NUMBER, MAX_REWARD


class RequestError(Exception):
    """A refused call, which has changed nothing. `field` is the part of the request at fault."""

    def __init__(self, status: int, field: str, reason: str) -> None:
        super().__init__(f"`{field}`: {reason}")
        self.status, self.field = status, field

    @classmethod
    def from_validation(cls, error: ValidationError, field: str = "") -> "RequestError":
        """The error for pydantic's first complaint about `field`, or about a whole body."""
        problem = error.errors(include_url=False, include_input=False)[0]
        path = [field, *problem["loc"]] if field else list(problem["loc"]) or ["body"]
        path = path[:2] if path[0] == "moves" else path  # The rest names a member of a union.
        location = str(path[0])[:100] + "".join(f"[{brief(key)}]" for key in path[1:])
        reason = problem["msg"].replace(" after validation", "").replace("Input should", "it must")
        reason = reason.replace("keyword argument", "field")
        request_error = cls(422, location, f"{reason[0].lower()}{reason[1:]}.")
        request_error.field = str(path[0])[:100]
        return request_error

    def body(self) -> State:
        """The JSON body of the reply."""
        return {"detail": str(self), "field": self.field}


def _int_if_integral(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


_Count: TypeAlias = Annotated[
    int, Field(strict=True, ge=0, le=MAX_NUMBER), BeforeValidator(_int_if_integral)
]
_Action: TypeAlias = Annotated[
    int, Field(strict=True, ge=-MAX_NUMBER, le=MAX_NUMBER), BeforeValidator(_int_if_integral)
]
_Reward: TypeAlias = Annotated[float, Field(strict=True, ge=-MAX_REWARD, le=MAX_REWARD)]


# Dataclasses are quicker than models to build and to tell apart. Their docstrings are the routes'
# summaries in the OpenAPI document.
_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(config=_CONFIG, kw_only=True)
class WithOptions:
    """A call that may carry the player's options."""

    greedy: StrictBool | None = Field(
        None, description="Act deterministically. Not allowed in a training episode."
    )
    simulations: _Count | None = Field(None, description="The size of an agent's search.")
    temperature: Annotated[float, Field(strict=True, ge=0, le=MAX_TEMPERATURE)] | None = Field(
        None, description="Sample actions at this temperature."
    )
    strength: Annotated[float, Field(strict=True, ge=0, le=1)] | None = Field(
        None, description="From 0, which plays at random, to 1, which is the player's best."
    )

    def options(self, max_simulations: int) -> PlayerOptions:
        """The options, if they are within the server's limit."""
        if (self.simulations or 0) > max_simulations:
            raise RequestError(422, "simulations", f"there may be {max_simulations:,} at most.")
        try:
            return PlayerOptions(self.simulations, self.temperature, self.strength, self.greedy)
        except UsageError as error:
            raise RequestError(422, "temperature", str(error)) from None


@dataclass(config=_CONFIG, kw_only=True)
class MoveCall(WithOptions):
    """Ask for the player's move in a position."""

    moves: list[_Action | Annotated[str, Field(strict=True, max_length=200)]] = Field(
        max_length=MAX_MOVES, description="The actions from the start, as numbers or names."
    )
    seed: Annotated[str, Field(pattern="^0x[0-9a-fA-F]{1,16}$")] | None = Field(
        None, description="The seed in a game's record, if the moves do not settle its luck."
    )


@dataclass(config=_CONFIG, kw_only=True)
class Start(WithOptions):
    """Begin an episode for one agent."""

    train: StrictBool | None = Field(
        None, description="False keeps the episode out of training, if the server trains."
    )
    seat: _Count | None = Field(
        None,
        description="Which agent of a multi-agent environment; by default the first that is "
        "served.",
    )


@dataclass(config=_CONFIG, kw_only=True)
class EpisodeCall:
    """A call within an episode."""

    step: _Count | None = Field(
        None,
        description="A sequence number for safe retries: a repeated number gets the same reply.",
    )
    reward: _Reward | None = Field(None, description="Added to the reward of the previous action.")


@dataclass(config=_CONFIG, kw_only=True)
class Act(EpisodeCall):
    """Ask for an action."""

    observation: Any
    mask: Any = None


@dataclass(config=_CONFIG, kw_only=True)
class Log(EpisodeCall):
    """Report an action that the caller chose. A learner imitates it."""

    observation: Any
    action: Any
    mask: Any = None


@dataclass(config=_CONFIG, kw_only=True)
class Reward(EpisodeCall):
    """Add to the reward of the previous action."""

    reward: _Reward = Field()


@dataclass(config=_CONFIG, kw_only=True)
class End(EpisodeCall):
    """Close an episode with its last observation."""

    observation: Any
    truncated: StrictBool | None = Field(
        None, description="True if it was cut short, as by a time limit."
    )


CALL_TYPES: dict[str, type[Start | EpisodeCall]] = {
    call_type.__name__.lower(): call_type for call_type in (Start, Act, Log, Reward, End)
}
ADAPTERS = {name: TypeAdapter(kind) for name, kind in CALL_TYPES.items()}
MOVE_ADAPTER = TypeAdapter(MoveCall)

Call: TypeAlias = tuple[
    str, Start | EpisodeCall
]  # An episode's name (empty for a start) and a body.


def read_call(kind: str, episode: str, body: Any) -> Call:
    """The validated call in the `body` of a request to the route `kind`."""
    return episode, read_body(ADAPTERS[kind], body)


def read_body(adapter: TypeAdapter[Any], body: Any) -> Any:
    """A request's `body`, as the type of `adapter`."""
    if not isinstance(body, dict):
        raise RequestError(422, "body", "it must be a JSON object.")
    try:
        return adapter.validator.validate_python(body)
    except ValidationError as error:
        raise RequestError.from_validation(error) from None


def read_entry(entry: Any) -> Call | RequestError:
    """One call of a batch: the body of its own route, with its `call` and `episode`."""
    if not isinstance(entry, dict):
        return RequestError(422, "calls", "each must be a JSON object.")
    kind = entry.pop("call", None)
    if not isinstance(kind, str) or kind not in CALL_TYPES:
        return RequestError(422, "call", f"it must be one of {', '.join(CALL_TYPES)}.")
    episode = "" if kind == "start" else entry.pop("episode", None)
    if not isinstance(episode, str):
        return RequestError(422, "episode", "it must be the text that a start gave.")
    try:
        return read_call(kind, episode, entry)
    except RequestError as request_error:
        return request_error
