"""The base class of trained agents, and the checks of what a caller passes to one.

Code outside this package asks an agent what it can do through the members of `Agent`, and does not
test its class. A new kind therefore needs only a subclass, and a line in `randori.agents.loading`.
"""

import abc
import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from randori.agents.legality import require_legal
from randori.agents.player import ActInput, ActOutput, PolicyValue
from randori.base.errors import UsageError, brief
from randori.base.paths import user_path
from randori.base.types import Array, State
from randori.envs import masks, spaces
from randori.envs.adapters.live_games import live_turn
from randori.envs.env import SeatGroup, Teams
from randori.envs.game_state import GameState
from randori.maths.rng import Purpose, bits, branch, derive, spawn
from randori.storage import checkpoints
from randori.storage.outputs import Output


class Agent(abc.ABC):
    """A trained player, with its spaces and statistics. Get one from `load`.

    Acting changes none of these. `act`, `probabilities` and `value` take one observation, just as
    the environment gives it, and a mask is true where an action is legal. `memory` is None at the
    start of an episode, and after that whatever `act` last returned for that seat. In place of an
    observation, mask and seat, they take a live game or an OpenSpiel state, and leave it unchanged.

    Those three, `act_batch`, `save` and `seed` are all that is public.
    """

    kind: ClassVar[str]  # Its name in a saved agent, by which `randori.agents.loading` finds it.
    group: SeatGroup  # Its seats and spaces. One that has several overrides `groups` instead.
    design: Any = None  # A dataclass of the settings that fix its architecture, if it has any.
    memory_size: int  # Of the hidden state and stacked frames that it carries between steps.
    teams: Teams = ()  # Those that it was trained in.
    cloned = False  # Whether it learned by imitation, so that its values are of another's play.
    origin: Any = None  # Its run and task, where it was loaded from one. It is not saved.

    def __getstate__(self) -> State:
        """The attributes for a copy or a pickle, with a new random state so that they differ."""
        state = dict(vars(self))
        if "_stream" in state:
            state["_stream"] = branch(state["_stream"], np.zeros(1, np.intp))
        return state

    # One observation at a time, for users.

    def seed(self, seed: int) -> None:
        """Make the actions that `act` samples from here on repeatable."""
        self._stream = np.array([derive(seed, Purpose.PLAYERS)], np.uint64)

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

    def act_batch(
        self,
        observations: Any,
        memory: Array | None = None,
        masks: Any = None,
        seat: int = 0,
        greedy: bool = False,
    ) -> tuple[Any, Array | None]:
        """`act` for many observations at once. Its arguments and results have a row for each.

        Nested observations and actions are batched as in Gymnasium's vector environments, and
        observations may also be a list.
        """
        group = next((each for each in self.groups if seat in each.seats), self.groups[0])
        rows = _rows_of(group, observations)
        memories, legal = ([None] * len(rows) if x is None else x for x in (memory, masks))
        if not len(rows) == len(memories) == len(legal) > 0:
            raise UsageError("Give one or more observations, and as many of any memories or masks.")
        turns = [one_turn(self, *row, seat) for row in zip(rows, memories, legal, strict=True)]

        def joined(name: str) -> Any:
            parts = [getattr(each, name) for each in turns]
            return None if parts[0] is None else np.concatenate(parts)

        streams = spawn(int(bits(self._stream, 0)), len(rows))
        columns = map(joined, ("copies", "seats", "observations", "masks", "memory"))
        output = self.choose(ActInput(group, *columns, streams, greedy))  # type: ignore[call-arg]
        actions = spaces.assemble(group.action_space, iter(group.actions.parts(output.actions)))
        return actions, output.memory if self.memory_size else None

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write the agent to a new folder, which `load` and every command take as a player."""
        output = Output(path, overwrite, checkpoints.is_checkpoint, is_folder=True, is_data=True)
        with output.drafted() as draft:
            draft.rmdir()
            checkpoints.write(draft, {"agent": self.state()})
        return user_path(path)

    def __repr__(self) -> str:
        group = self.groups[0]
        shown = spaces.show(group.observation_space), spaces.show(group.action_space)
        return "<{} agent that observes {} and acts in {}>".format(self.kind, *shown)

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

    def _act_by_choosing(
        self, observation: Any, memory: Array | None, mask: Any, seat: int, greedy: bool
    ) -> tuple[Any, Array | None]:
        """`act`, by way of `choose`."""
        turn = one_turn(self, observation, memory, mask, seat, greedy)
        output = self.choose(turn)
        require_legal(type(self).__name__, turn, output.actions)
        next_memory = output.memory[0] if self.memory_size else None
        return turn.group.actions.read(output.actions, 0), next_memory

    # A batch at a time, as a `Player`.

    def check_fit(self, group: SeatGroup) -> None:
        """Raise `UsageError` unless this agent can play in the seats of `group`."""
        require_alike(self.group, group)

    @abc.abstractmethod
    def choose(self, turn: ActInput) -> ActOutput:
        """An action and the next memory for every row of `turn`."""

    @abc.abstractmethod
    def analyse(self, turn: ActInput) -> PolicyValue:
        """The action probabilities and the value for every row of `turn`."""

    def analyse_preferences(self, turn: ActInput) -> PolicyValue:
        """`analyse`, with `preferences` too if its probabilities leave actions unranked."""
        return self.analyse(turn)

    # Saving.

    @abc.abstractmethod
    def state(self, std: float | None = None, /) -> State:
        """The whole agent as plain data, sharing nothing that training will change.

        A `std` replaces the standard deviation of its continuous actions.
        """

    # What it can do. The defaults are those of a policy that samples and does not search.

    @property
    def groups(self) -> Sequence[SeatGroup]:
        """The seats that it can fill, with their spaces."""
        return [self.group]

    @property
    def samples_actions(self) -> bool:
        """Whether it may choose otherwise when it is not asked to be greedy."""
        return True

    @property
    def reports_probs(self) -> bool:
        """Whether `analyse` gives its real probabilities, and not just the action that it chose."""
        return True

    @property
    def simulations(self) -> int | None:
        """The size of the search before each action, or None if it cannot search."""
        return None

    @property
    def searches_real_rules(self) -> bool:
        """Whether any search is of the live game's rules, and not of a learned model."""
        return False

    def with_simulations(self, simulations: int) -> "Agent":
        """The same agent with another size of search, or itself if it cannot search."""
        return self

    def fixed_settings(self) -> State:
        """The settings that fix its architecture, which a run that starts from it must keep."""
        return {} if self.design is None else dataclasses.asdict(self.design)

    def default_settings(self) -> State:
        """The settings that a run which starts from it takes, unless the user gives others."""
        return {}


def require_alike(own: SeatGroup, group: SeatGroup) -> None:
    """Raise `UsageError` unless an agent made for `own` can play in the seats of `group`."""
    if not set(group.seats) <= set(own.seats):
        raise UsageError(
            f"The agent plays seats {own.seats}, not {group.seats}. Use the game that it trained "
            "on, and fill the other seats with --opponent."
        )
    if not spaces.same_structure(own.observation_space, group.observation_space):
        raise _wrong_space("observes", own.observation_space, group.observation_space)
    if not spaces.same_values(own.action_space, group.action_space):
        raise _wrong_space("acts in", own.action_space, group.action_space)
    if own.masked and not group.masked:
        raise UsageError("The agent was trained with action masks, and the environment gives none.")


def _wrong_space(verb: str, agent_space: Any, env_space: Any) -> UsageError:
    return UsageError(
        f"The agent does not fit this environment: it {verb} {spaces.show(agent_space)}, and the "
        f"environment's space is {spaces.show(env_space)}. Use the environment that it trained on."
    )


def one_turn(
    agent: Agent, observation: Any, memory: Any, mask: Any, seat: int, greedy: bool = False
) -> ActInput:
    """A caller's arguments, checked and made into an input of one row."""
    observation, mask, seat, position = unpacked(agent, observation, mask, seat)
    group = next((each for each in agent.groups if seat in each.seats), agent.groups[0])
    obs, memories, seats = checked_row(group, agent.memory_size, observation, memory, seat)
    legal = checked_mask(group, mask, obs)
    copies = np.zeros_like(seats)
    return ActInput(group, copies, seats, obs, legal, memories, agent._stream, greedy, position)


def _rows_of(group: SeatGroup, observations: Any) -> list[Any]:
    """Each observation in a batch."""
    try:
        if isinstance(observations, list):
            return observations
        if not group.observations.nested:
            return list(np.asarray(observations))
        return list(iterate(batch_space(group.observation_space), observations))
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"Expected a batch of observations, not {brief(observations)}.") from None


def unpacked(
    agent: Agent, observation: Any, mask: Any, seat: int
) -> tuple[Any, Any, int, Callable[[int], GameState] | None]:
    """A caller's observation, mask and seat, which a live game supplies, and any such position."""
    if (turn := live_turn(observation, seat)) is None:
        return observation, mask, seat, None
    count = sum(agent.groups[0].actions.choices)
    if max(turn.legal) >= count:
        raise UsageError(
            f"The game allows action {max(turn.legal)}, and the agent has only {count} actions. "
            "Use the game that it trained on."
        )
    mask = np.isin(range(count), turn.legal) if mask is None else mask
    return turn.observation, mask, turn.seat, lambda copy: turn.position()


def checked_row(
    group: SeatGroup, memory_size: int, observation: Any, memory: Any, seat: int
) -> tuple[Array, Array, Array]:
    """A caller's observation, memory and seat, checked and made into batches of one row."""
    if seat not in group.seats:
        raise UsageError(f"The agent plays seats {group.seats}, not {brief(seat)}.")
    spec = group.observations
    obs = spec.zeros(1)
    try:
        spec.write(obs[0, ...], observation)
        fault = f", not {brief(observation)}." if spec.find_invalid(obs) else ""
    except UsageError as error:
        fault = f". {error}"
    if fault:
        raise UsageError(f"Expected one finite observation from {spaces.show(spec.space)}{fault}")
    return obs, _one_memory(memory_size, memory), np.array([seat])


def checked_mask(group: SeatGroup, mask: Any, observations: Array) -> Array | None:
    """A caller's mask, or else the one in the observation, checked and flattened to [1, action]."""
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
        raise UsageError(
            f"A mask must allow at least one action for each discrete choice, not {brief(mask)}."
        )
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
