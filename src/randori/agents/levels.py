"""Players at a level: with a `temperature`, or at less than full `strength`.

A player's preferences are the logarithms of its probabilities, and it samples from their softmax at
some temperature. Lowering the strength raises that temperature and shrinks any search. So a weak
level still finds the moves that are obvious, and errs where the choice is close or lies deep.
"""

import math
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from randori.agents.agent import Agent, one_turn
from randori.agents.dispatch import analyse_choice
from randori.agents.mixture import Mixture
from randori.agents.options import PlayerOptions
from randori.agents.player import (
    ActInput,
    ActOutput,
    Analysable,
    Player,
    PolicyValue,
    RemembersActions,
)
from randori.base.errors import UsageError
from randori.base.types import Array, State
from randori.envs.env import SeatGroup
from randori.maths.sampling import sample_categorical

MAX_PREFERENCE_GAP = 12.0  # No legal action is less liked than the best by more.
# These space the levels about evenly by their scores against each other.
TEMPERATURE_SCALE, TEMPERATURE_POWER = 2.0, 0.6


def added_temperature(strength: float) -> float:
    """The temperature that a `strength` above 0 adds to the player's own."""
    return TEMPERATURE_SCALE * math.pow((1 - strength) / strength, TEMPERATURE_POWER)


def simulations_at(strength: float, simulations: int) -> int:
    """The size of the search at `strength`, for an agent whose own is `simulations`."""
    return round(simulations**strength) if simulations else 0


def at_level(analysis: PolicyValue, turn: ActInput, options: PlayerOptions) -> PolicyValue:
    """The probabilities with which the player that gave `analysis` plays under `options`."""
    strength = 1.0 if options.strength is None else options.strength
    own = options.temperature
    if own is None:
        is_greedy = (turn.greedy or options.greedy) and analysis.heeds_greedy
        own = 1.0 if analysis.is_policy and not is_greedy else 0.0
    legal = np.ones(analysis.probabilities.shape, bool) if turn.masks is None else turn.masks
    if strength == 0:
        weights = legal.astype(float)
    elif temperature := own + added_temperature(strength):
        preferences = analysis.preferences
        if preferences is None:
            preferences = np.log(analysis.probabilities.clip(1e-300))
        preferences = np.where(legal, preferences, -np.inf)
        gaps = preferences.max(axis=1, keepdims=True) - preferences
        gaps = gaps.clip(max=MAX_PREFERENCE_GAP) if strength < 1 else gaps
        weights = legal * np.exp(-gaps / temperature)
    else:
        weights = (np.arange(legal.shape[1]) == analysis.best[:, None]).astype(float)
    probs = weights / weights.sum(axis=1, keepdims=True)
    return replace(analysis, probabilities=probs, is_policy=True, heeds_greedy=False)


class PlayerAtLevel:
    """Any `player` of Discrete actions, sampling as its `options` say."""

    def __init__(self, player: Player, options: PlayerOptions) -> None:
        self.player = player
        self.options = options
        self.memory_size = player.memory_size

    def check_fit(self, group: SeatGroup) -> None:
        require_discrete(group)
        self.player.check_fit(group)

    def choose(self, turn: ActInput) -> ActOutput:
        player, memory = self.player, turn.memory
        if self.memory_size and not isinstance(player, Agent):
            own = player.choose(replace(turn, greedy=False))  # A user's class is asked only once.
            analysis, memory = _stated_by(own, turn), own.memory
        else:
            analysis = self._own_analysis(turn)
            if isinstance(player, Agent) and self.memory_size:
                memory = player.with_simulations(0).choose(turn).memory
        probs = at_level(analysis, turn, self.options).probabilities
        actions = sample_categorical(probs, turn.streams) + turn.group.actions.leaves[0].starts
        return ActOutput(actions.astype(turn.group.actions.type), self.recall(memory, actions))

    def analyse(self, turn: ActInput) -> PolicyValue:
        return at_level(self._own_analysis(turn), turn, self.options)

    def recall(self, memory: Array, actions: Array) -> Array:
        """As in `RemembersActions`."""
        if self.memory_size and isinstance(self.player, RemembersActions):
            return self.player.recall(memory, actions)
        return memory

    def _own_analysis(self, turn: ActInput) -> PolicyValue:
        if isinstance(self.player, Agent):
            return self.player.analyse_preferences(turn)
        if isinstance(self.player, Analysable):
            return self.player.analyse(turn)
        return analyse_choice("expert", self.player, turn)


class AgentAtLevel(Agent):
    """A trained `agent` with `options` other than `simulations`, which it holds itself."""

    kind = "at-level"

    def __init__(self, agent: Agent, options: PlayerOptions) -> None:
        self.agent, self.options = agent, options
        self.design, self.teams, self.origin = agent.design, agent.teams, agent.origin
        self.memory_size = agent.memory_size
        self._player: Any = agent  # If it is only greedy, its actions may be of any kind.
        if options.changes_sampling:
            for group in agent.groups:
                require_discrete(group)
            strength = 1.0 if options.strength is None else options.strength
            weaker = agent.with_simulations(simulations_at(strength, agent.simulations or 0))
            self._player = PlayerAtLevel(weaker, options)
        self.seed(secrets.randbits(64))

    def act(
        self,
        observation: Any,
        memory: Array | None = None,
        mask: Any = None,
        seat: int = 0,
        greedy: bool = False,
    ) -> tuple[Any, Array | None]:
        return self._act_by_choosing(observation, memory, mask, seat, greedy)

    def probabilities(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> Any:
        if not self.options.changes_sampling:
            return self.agent.probabilities(observation, memory, mask, seat)
        return self.analyse(one_turn(self, observation, memory, mask, seat)).probabilities[0]

    def value(self, observation: Any, memory: Array | None = None, seat: int = 0) -> float:
        return self.agent.value(observation, memory, seat)

    def check_fit(self, group: SeatGroup) -> None:
        self.agent.check_fit(group)

    def choose(self, turn: ActInput) -> ActOutput:
        greedy = turn.greedy if self.options.greedy is None else self.options.greedy
        output: ActOutput = self._player.choose(replace(turn, greedy=greedy))
        return output

    def analyse(self, turn: ActInput) -> PolicyValue:
        greedy = turn.greedy if self.options.greedy is None else self.options.greedy
        turn = replace(turn, greedy=greedy)
        analysis: PolicyValue = self._player.analyse(turn)
        if greedy and not self.options.changes_sampling:
            return at_level(analysis, turn, self.options)
        return analysis

    def recall(self, memory: Array, actions: Array) -> Array:
        """As in `RemembersActions`."""
        if isinstance(self.agent, RemembersActions):
            return self.agent.recall(memory, actions)
        return memory

    def state(self, std: float | None = None, /) -> State:
        return {"kind": self.kind, "agent": self.agent.state(std), "options": self.options.given()}

    @property
    def groups(self) -> Sequence[SeatGroup]:
        return self.agent.groups

    @property
    def samples_actions(self) -> bool:
        return self.options.changes_sampling

    @property
    def reports_probs(self) -> bool:
        return self.agent.reports_probs

    @property
    def simulations(self) -> int | None:
        return self.agent.simulations

    @property
    def searches_real_rules(self) -> bool:
        return self.agent.searches_real_rules

    def with_simulations(self, simulations: int) -> "AgentAtLevel":
        return AgentAtLevel(self.agent.with_simulations(simulations), self.options)


def agent_with_options(agent: Agent, options: PlayerOptions) -> Agent:
    """`agent` under `options`, which override any that it has. It shares the agent's weights."""
    if isinstance(agent, AgentAtLevel):
        options = agent.options.updated(options)
        agent = agent.agent
    if options.simulations is not None:
        if agent.simulations is None:
            raise UsageError("`simulations` is for `muzero` and `alphazero` agents. Leave it out.")
        agent = agent.with_simulations(options.simulations)
    options = replace(options, simulations=None)
    if not (options.changes_sampling or options.greedy):
        return agent
    if isinstance(agent, Mixture):  # Its member for the episode is what plays worse.
        return agent.with_members([agent_with_options(each, options) for each in agent.members])
    return AgentAtLevel(agent, options)


def player_with_options(player: Player, options: PlayerOptions) -> Player:
    """Any player under `options`, apart from `greedy`, which whoever seats it asks for."""
    if isinstance(player, Agent):
        return agent_with_options(player, replace(options, greedy=None))
    if options.simulations is not None:
        raise UsageError(
            "`simulations` is for `muzero` and `alphazero` agents. Other searches have their size "
            "in their names, as in mcts:1000."
        )
    if isinstance(player, PlayerAtLevel):
        options = player.options.updated(options)
        player = player.player
    options = replace(options, greedy=None)
    return PlayerAtLevel(player, options) if options.changes_sampling else player


def require_discrete(group: SeatGroup) -> None:
    """Refuse seats whose action is not one discrete choice."""
    if not isinstance(group.action_space, Discrete):
        raise UsageError("`strength` and `temperature` need Discrete actions. Leave them out.")


def _stated_by(output: ActOutput, turn: ActInput) -> PolicyValue:
    """The analysis that is implied by a player's actions, and by any probabilities with them."""
    chosen = output.actions - turn.group.actions.leaves[0].starts
    probs = output.probs
    if probs is None:
        probs = (np.arange(turn.group.actions.choices[0]) == chosen[:, None]).astype(float)
    return PolicyValue(probs, probs.argmax(axis=1), np.full(len(probs), np.nan))
