"""What every trained agent offers."""

import abc
from typing import Any

import numpy as np

from randori.base.types import Array, State
from randori.envs.shape import Group, Teams
from randori.maths.streams import branch
from randori.players.player import Appraisal, Choice, Turn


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
    def check_fit(self, group: Group) -> None:
        """Raise `UsageError` unless this agent can play in the seats of `group`."""

    @abc.abstractmethod
    def choose(self, turn: Turn) -> Choice:
        """Decide a batch of turns."""

    @abc.abstractmethod
    def appraise(self, turn: Turn) -> Appraisal:
        """Weigh a batch of turns."""

    @abc.abstractmethod
    def state(self, spread: float | None = None) -> State:
        """The whole agent as plain data, sharing nothing that training will change.

        A `spread` replaces that of its continuous actions.
        """
