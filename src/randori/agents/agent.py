"""What every trained agent offers.

Checks the observation, memory and mask that a caller gives an agent, and makes rows of them.
"""

import abc
import contextlib
from typing import Any

import numpy as np

from randori.agents.player import ActInput, ActOutput, PolicyValue
from randori.base.errors import UsageError, brief
from randori.base.types import Array, State
from randori.envs import masks, spaces
from randori.envs.env import SeatGroup, Teams
from randori.maths.rng import branch


def one_row(
    group: SeatGroup, memory_size: int, observation: Any, memory: Any, seat: int
) -> tuple[Array, Array, Array]:
    """The observations, memories and seats [1, ...]."""
    if seat not in group.seats:
        raise UsageError(f"The agent plays seats {group.seats}, not {brief(seat)}.")
    form = group.observations
    rows = form.zeros(1)
    try:
        form.write(rows[0, ...], observation)
        fault = f", not {brief(observation)}." if form.find_invalid(rows) else ""
    except UsageError as error:
        fault = f". {error}"
    if fault:
        raise UsageError(f"Expected one finite observation from {spaces.show(form.space)}{fault}")
    return rows, _one_memory(memory_size, memory), np.array([seat])


def one_mask(group: SeatGroup, mask: Any, observations: Array) -> Array | None:
    """The masks [1, action], which may come from the observation."""
    actions = group.actions
    if mask is None and group.masked:
        if not masks.in_observation(group.observations):
            raise UsageError("The agent was trained with masks: pass `mask=`.")
        mask = group.observations.read(observations, 0)[masks.KEY]
    if mask is None:
        return None
    if not actions.choices:
        raise UsageError("This agent's actions are continuous, so cannot be masked.")
    legal = masks.flatten(actions, mask)[None]
    if not actions.playable(legal)[0]:
        raise UsageError(f"A mask needs one at least true for each choice, not {brief(mask)}.")
    return legal


def _one_memory(size: int, memory: Any) -> Array:
    if memory is None:
        return np.zeros((1, size), np.float32)
    with contextlib.suppress(TypeError, ValueError):
        rows = np.array(memory, np.float32)[None]
        if rows.shape == (1, size) and np.isfinite(rows).all():
            return rows
    raise UsageError(
        "`memory` must be None at the start of an episode, and then what this agent's act() "
        f"last returned, not {brief(memory)}."
    )


class Agent(abc.ABC):
    """A trained player, with its spaces and statistics. Get one from `load`.

    Acting changes none of these. `act`, `probabilities` and `value` take one observation, just as
    the environment gives it, and a mask is true where an action is legal. `memory` is None at the
    start of an episode, and after that whatever `act` last returned for that seat.

    Those three and `seed` are all that is public.
    """

    design: Any  # A dataclass of the settings that fix its form.
    memory_size: int
    teams: Teams = ()  # Those that it was trained in.
    cloned = False  # Whether it learned by imitation, so that its values are of another's play.
    origin: Any = None  # Its run and task, where it was loaded from one. It is not saved.

    def __getstate__(self) -> State:
        """A copy or a pickle gets a new stream from this one's, so no two draw the same samples."""
        state = dict(vars(self))
        if "_stream" in state:
            state["_stream"] = branch(state["_stream"], np.zeros(1, np.intp))
        return state

    @abc.abstractmethod
    def seed(self, seed: int) -> None:
        """Make the actions that `act` samples from here on repeatable."""

    @abc.abstractmethod
    def act(
        self,
        observation: Any,
        memory: Array | None = None,
        mask: Any = None,
        seat: int = 0,
        greedy: bool = False,
    ) -> tuple[Any, Array | None]:
        """An action, and the memory to pass with this episode's next observation."""

    @abc.abstractmethod
    def probabilities(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> Any:
        """Each discrete action's probability, from the space's first action upwards.

        Where there are several choices, this has an array for each, nested as the space is.
        """

    @abc.abstractmethod
    def value(self, observation: Any, memory: Array | None = None, seat: int = 0) -> float:
        """The expected discounted return, in the environment's reward units."""

    @abc.abstractmethod
    def check_fit(self, group: SeatGroup) -> None:
        """Raise `UsageError` unless this agent can play in the seats of `group`."""

    @abc.abstractmethod
    def choose(self, turn: ActInput) -> ActOutput:
        """Decide a batch of turns."""

    @abc.abstractmethod
    def analyse(self, turn: ActInput) -> PolicyValue:
        """Weigh a batch of turns."""

    @abc.abstractmethod
    def state(self, spread: float | None = None) -> State:
        """The whole agent as plain data, sharing nothing that training will change.

        A `spread` replaces that of its continuous actions.
        """
