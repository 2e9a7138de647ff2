"""An agent that searches before it moves: MuZero's and AlphaZero's."""

import copy
import logging
import math
import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from randori.agents import saving
from randori.agents.agent import Agent, checked_row, one_turn, unpacked
from randori.agents.compiled_simulator import CompiledSimulator
from randori.agents.learned_model import LearnedModel
from randori.agents.muzero_model import VERSIONS, MuZeroConfig, MuZeroModel
from randori.agents.options import MAX_SIMULATIONS
from randori.agents.player import ActInput, ActOutput, PolicyValue
from randori.agents.search_fairness import require_no_hidden_chance
from randori.agents.search_models import (
    GameStateSimulator,
    SnapshotSimulator,
    no_rules_error,
)
from randori.agents.shared_search import Roots, search_shared
from randori.base.errors import UsageError, whole_number
from randori.base.memory import Need, require_memory
from randori.base.threads import parallel_map
from randori.base.types import Array, State
from randori.envs.compiled_games.position import CompiledPosition, PositionBatch
from randori.envs.compiled_games.vector import CompiledGameVector
from randori.envs.env import Env, SeatGroup, copywise_snapshot
from randori.envs.game_state import rules_of
from randori.envs.state_batch import StateBatch, collector_paused
from randori.maths.sampling import sample_categorical
from randori.maths.support import Support
from randori.search.guided import SearchConfig, SearchOutput, search
from randori.search.tree import Tree

KIND = "planner"
_CHUNK_BYTES = 64 * 2**20  # Of the trees that grow at once.
# In typical rewards. Without it, normalising would magnify the noise among equally good moves.
_MIN_Q_RANGE = 0.1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchResult:
    """The result of one search.

    Where actions have several parts, arrays run over every combination, with the last part changing
    fastest.
    """

    action: Any
    probabilities: Array  # [action] from the space's first upwards
    value: float  # To the seat that moves.
    visits: Array  # [action]
    depth: int  # Of the deepest node.
    principal_line: list[Any]  # The actions that it expects, beginning with `action`.


class SearchAgent(Agent):
    """An agent that plays its search's best move, or with no simulations its policy's."""

    kind = KIND
    design: MuZeroConfig

    def __init__(
        self, group: SeatGroup, config: MuZeroConfig, search_config: SearchConfig, seed: int = 0
    ) -> None:
        self.group = group
        self.design = config
        self.search_config = search_config
        self.model = MuZeroModel(group, config, seed)
        self.memory_size = self.model.memory_size
        self._has_warned = False
        self.seed(secrets.randbits(64))

    @property
    def simulations(self) -> int:
        return self.search_config.simulations

    @property
    def searches_real_rules(self) -> bool:
        return not self.design.dynamics

    @property
    def samples_actions(self) -> bool:
        return self.search_config.simulations == 0

    @property
    def min_q_range(self) -> float:
        """The least that a search divides its Q-values by."""
        return _MIN_Q_RANGE * self.model.support.unit

    def with_simulations(self, simulations: int) -> Self:
        """The same agent, with another size of search."""
        count = whole_number("simulations", simulations, 0, MAX_SIMULATIONS)
        other = copy.copy(self)
        other.search_config = replace(self.search_config, simulations=count)
        other.require_room(other.search_config)
        return other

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
        output = self.analyse(one_turn(self, observation, memory, mask, seat, greedy=True))
        return self.model.moves.by_choice(output.probabilities[0])

    def value(self, observation: Any, memory: Array | None = None, seat: int = 0) -> float:
        observation, _, seat, _ = unpacked(self, observation, None, seat)
        row = checked_row(self.group, self.memory_size, observation, memory, seat)
        return float(self.model.evaluate(self.model.preprocess(*row)[0])[1][0, seat])

    def search(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> SearchResult:
        """The search behind the action that `act` would take greedily."""
        turn = one_turn(self, observation, memory, mask, seat, greedy=True)
        output = self._search_or_policy(
            self.model.preprocess(turn.observations, turn.memory, turn.seats)[0], turn
        )
        moves = output.lines[0][output.lines[0] >= 0]
        line = [
            self.group.actions.read(self.model.moves.actions(moves), i) for i in range(len(moves))
        ]
        value = float(output.values[0, turn.seats[0]])
        depth = int(output.depths[0])
        return SearchResult(line[0], output.policies[0], value, output.visits[0], depth, line)

    def choose(self, turn: ActInput) -> ActOutput:
        model_input, memory = self.model.preprocess(turn.observations, turn.memory, turn.seats)
        output = self._search_or_policy(model_input, turn)
        sampling = not turn.greedy and not output.depths.any()
        moves = sample_categorical(output.policies, turn.streams) if sampling else output.actions
        return ActOutput(self.model.moves.actions(moves), self.model.record_moves(memory, moves))

    def analyse(self, turn: ActInput) -> PolicyValue:
        model_input, _ = self.model.preprocess(turn.observations, turn.memory, turn.seats)
        output = self._search_or_policy(model_input, replace(turn, streams=turn.streams.copy()))
        probs = output.policies / output.policies.sum(axis=1, keepdims=True, dtype=float)
        values = output.values[np.arange(len(model_input)), turn.seats]
        searched = output.depths.any()
        return PolicyValue(
            probs, output.actions, values, not searched, found=output if searched else None
        )

    def analyse_preferences(self, turn: ActInput) -> PolicyValue:
        analysis = self.analyse(turn)
        if analysis.found is None:
            return analysis
        # The prior counts as one more simulation, so it ranks the moves that got no visit.
        model_input, _ = self.model.preprocess(turn.observations, turn.memory, turn.seats)
        priors = self._policy_alone(model_input, turn).policies
        weights = self.search_config.simulations * analysis.probabilities + priors
        return replace(analysis, preferences=np.log(weights.clip(1e-300)))

    def recall(self, memory: Array, actions: Array) -> Array:
        return self.model.record_moves(memory, self.model.moves.of(actions))

    def search_batch(
        self,
        model_input: Array,
        legal: Array,
        rng_states: Array,
        config: SearchConfig,
        temperature: float | None = None,
        turn: ActInput | None = None,
    ) -> SearchOutput:
        """Search from `model_input` [root]. The real rules need the `turn` that it is from."""
        roots = Roots(model_input, legal, rng_states, config, temperature)
        if self.design.dynamics:
            return self._search(roots, lambda _, *more: LearnedModel(*more), is_compiled=True)

        assert turn is not None
        env: Any = turn.env
        if env is not None and env.layout.hidden:
            raise UsageError(
                "This game hides information, which a search would see. Give --simulations 0."
            )
        if turn.position is not None:
            if (rules := rules_of(env)) is not None:
                rules.check_searchable()
            # PyTorch would use the other cores itself, and its results depend on a batch's size.
            if getattr(env, "search_processes", None) and self.model.network.fused:
                return search_shared(self, env, turn, roots)
            if isinstance(env, CompiledGameVector) and turn.position == env.position:
                return self._search_compiled(env.positions(turn.copies), roots, env)
            positions = list(map(turn.position, turn.copies.tolist()))
            return self.search_positions(positions, roots, env)

        if (snapshot := copywise_snapshot(env)) is None:
            raise no_rules_error()

        def simulator(rows: slice, *more: Any) -> SnapshotSimulator:
            return SnapshotSimulator(env, snapshot, turn.copies[rows], config.reward_weights, *more)

        try:
            require_no_hidden_chance(env, self.model.moves)
            return self._search(roots, simulator, env)
        finally:
            env.restore(snapshot)

    def search_positions(
        self, positions: Sequence[Any], roots: Roots, env: Env | None
    ) -> SearchOutput:
        """Search the real rules from `positions` [root], and charge their time to `env`."""
        if isinstance(positions[0], CompiledPosition):
            return self._search_compiled(PositionBatch.of(positions), roots, env)
        weights, nodes = roots.config.reward_weights, roots.config.simulations + 1

        def in_python(rows: slice, *more: Any) -> GameStateSimulator:
            return GameStateSimulator(
                StateBatch(positions[rows], nodes, self.group, weights), *more
            )

        with collector_paused():
            return self._search(roots, in_python, env)

    def _search_compiled(self, batch: PositionBatch, roots: Roots, env: Env | None) -> SearchOutput:
        def simulator(rows: slice, *more: Any) -> CompiledSimulator:
            return CompiledSimulator(batch.take(rows), roots.config.reward_weights, *more)

        state_bytes = batch.records.itemsize
        return self._search(roots, simulator, env, is_compiled=True, state_bytes=state_bytes)

    def _search(
        self,
        roots: Roots,
        make_model: Callable[..., Any],
        env: Env | None = None,
        *,
        is_compiled: bool = False,
        state_bytes: int = 0,
    ) -> SearchOutput:
        """Search in chunks that bound the trees' memory, on two threads if the work is large.

        Rows are independent, so no way of dividing them changes a result.
        """
        total, nodes = len(roots.legal), roots.config.simulations + 1

        def search_rows(rows: slice) -> SearchOutput:
            model_input, legal, rng_states, config, temperature = roots.take(rows)
            model = make_model(rows, self.model, model_input, legal, nodes)
            output = search(model, config, self.min_q_range, rng_states, temperature)
            if env is not None:
                env.lookahead_seconds += model.seconds
            return output

        tree_bytes = self._tree_bytes(roots.config) + state_bytes * nodes
        two_threads = is_compiled and self.model.should_use_two_threads(total)
        count = min(math.ceil(total * tree_bytes / _CHUNK_BYTES), total)
        if two_threads and count % 2:
            count += 1
        size = math.ceil(total / count)
        chunks = [slice(first, first + size) for first in range(0, total, size)]
        parts = parallel_map(search_rows, chunks) if two_threads else list(map(search_rows, chunks))
        return parts[0] if len(parts) == 1 else SearchOutput.join(parts)

    def require_room(self, config: SearchConfig) -> None:
        """Refuse a search whose tree would not fit in memory."""
        what = f"A search of {config.simulations:,} simulations"
        require_memory(Need(what, self._tree_bytes(config), "Ask for fewer."))

    def state(self, std: float | None = None, /) -> State:
        return {
            "kind": KIND,
            **saving.describe(self.group),
            "design": asdict(self.design),
            "style": asdict(self.search_config),
            "weights": saving.weights_of(self.model.network),
            "observation_moments": self.model.observations.state(),
            "support": self.model.support._asdict(),
        }

    def restore(self, state: State) -> None:
        """Take the weights and statistics of an agent of the same architecture."""
        saving.load_weights(self.model.network, state["weights"], self.design.code)
        self.model.observations.restore(state["observation_moments"])
        self.model.support = Support(**state["support"])
        self.model.version = next(VERSIONS)

    @classmethod
    def from_state(cls, state: State, trust_code: bool = False) -> Self:
        """The agent that gave `state`. Any code that it names is run only with `trust_code`."""
        widths = {name: tuple(state["design"][name]) for name in ("hidden", "dynamics_hidden")}
        config = MuZeroConfig(**state["design"] | widths)
        saving.require_trust(config.code, trust_code)
        agent = cls(saving.group_of(state), config, SearchConfig(**state["style"]))
        agent.restore(state)
        return agent

    def _search_or_policy(self, model_input: Array, turn: ActInput) -> SearchOutput:
        """A search without exploration, or the bare policy in the same form."""
        if self.search_config.simulations and (self.design.dynamics or self._has_rules(turn)):
            legal = self.model.moves.legal(turn.masks, len(model_input))
            return self.search_batch(
                model_input, legal, turn.streams, self.search_config, turn=turn
            )
        return self._policy_alone(model_input, turn)

    def _policy_alone(self, model_input: Array, turn: ActInput) -> SearchOutput:
        legal = self.model.moves.legal(turn.masks, len(model_input))
        logits, values = self.model.evaluate(model_input, legal)
        probs = np.exp(logits - logits.max(axis=1, keepdims=True))
        best = probs.argmax(axis=1)
        visits = np.zeros(probs.shape, np.int32)
        return SearchOutput(
            best, probs / probs.sum(1, keepdims=True), values, visits, visits[:, 0], best[:, None]
        )

    def _has_rules(self, turn: ActInput) -> bool:
        if turn.position is not None or copywise_snapshot(turn.env) is not None:
            return True
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "An `alphazero` agent needs the environment's rules to search. It has none here, "
                "so it uses its policy network alone. Give act() the game itself, or use /v1/move."
            )
        return False

    def _tree_bytes(self, config: SearchConfig) -> int:
        if self.design.dynamics:
            state_bytes = 4 * self.model.network.state_size
        else:
            state_bytes = 2 * self.group.observations.bytes  # A guess at a real position's size.
        node_bytes = Tree.node_bytes(self.model.moves.count, self.model.seats) + state_bytes
        return node_bytes * (config.simulations + 1)
