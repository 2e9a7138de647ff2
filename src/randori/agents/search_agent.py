"""An agent that searches before it moves: MuZero's and AlphaZero's."""

import copy
import logging
import secrets
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from randori.agents import saving, search_models
from randori.agents.agent import Agent, one_mask, one_row
from randori.agents.muzero_model import MuZeroConfig, MuZeroModel
from randori.agents.player import ActInput, ActOutput, PolicyValue
from randori.agents.policy import require_alike
from randori.agents.search_models import require_no_hidden_luck
from randori.base.errors import UsageError, whole_number
from randori.base.memory import Need, require_memory
from randori.base.threads import side_by_side
from randori.base.types import Array, State
from randori.envs.boards import Board
from randori.envs.env import SeatGroup, copywise_snapshot
from randori.envs.game_state import rules_of
from randori.maths.rng import Purpose, derive
from randori.maths.sampling import draw_from
from randori.maths.support import Support
from randori.search.guided import Model, SearchConfig, SearchOutput, search
from randori.search.tree import Tree

KIND = "planner"
MAX_SIMULATIONS = 100_000
_LOT_BYTES = 64 * 2**20  # Of the trees that grow at once.
_MIN_SPAN = 0.1  # In typical rewards. Without it, noise among equal moves would pass for choice.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchResult:
    """What one search found. Where actions have several parts, arrays run over every combination,
    with the last part changing fastest.
    """

    action: Any
    probabilities: Array  # [action] from the space's first upwards
    value: float  # To the seat that moves.
    visits: Array  # [action]
    depth: int  # Of the deepest node.
    principal_line: list[Any]  # The actions that it expects, beginning with `action`.


class SearchAgent(Agent):
    """It plays the best move that its search finds. With no simulations it is its bare policy."""

    kind = KIND
    design: MuZeroConfig

    def __init__(
        self, group: SeatGroup, design: MuZeroConfig, style: SearchConfig, seed: int = 0
    ) -> None:
        self.guide, self.style = MuZeroModel(group, design, seed), style
        self.group, self.design, self.memory_size = group, design, self.guide.memory_size
        self._has_said = False
        self.seed(secrets.randbits(64))

    @property
    def simulations(self) -> int:
        return self.style.simulations

    @property
    def searches_real_rules(self) -> bool:
        return not self.design.dynamics

    @property
    def samples_actions(self) -> bool:
        return self.style.simulations == 0

    def with_simulations(self, simulations: int) -> Self:
        """The same agent, with another size of search."""
        count = whole_number("simulations", simulations, 0, MAX_SIMULATIONS)
        other = copy.copy(self)
        other.style = replace(self.style, simulations=count)
        other.require_room(other.style)
        return other

    def seed(self, seed: int) -> None:
        self._stream = np.array([derive(seed, Purpose.PLAYERS)], np.uint64)

    def act(
        self,
        observation: Any,
        memory: Array | None = None,
        mask: Any = None,
        seat: int = 0,
        greedy: bool = False,
    ) -> tuple[Any, Array | None]:
        choice = self.choose(self._one_turn(observation, memory, mask, seat, greedy))
        after = choice.memory[0] if self.memory_size else None
        return self.group.actions.read(choice.actions, 0), after

    def probabilities(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> Any:
        found = self.analyse(self._one_turn(observation, memory, mask, seat))
        return self.guide.moves.by_choice(found.probabilities[0])

    def value(self, observation: Any, memory: Array | None = None, seat: int = 0) -> float:
        row = one_row(self.group, self.memory_size, observation, memory, seat)
        return float(self.guide.glance(self.guide.look(*row)[0])[1][0, seat])

    def search(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> SearchResult:
        """What lies behind the action that `act` would take greedily."""
        turn = self._one_turn(observation, memory, mask, seat)
        found = self._ponder(self.guide.look(turn.observations, turn.memory, turn.seats)[0], turn)
        moves = found.lines[0][found.lines[0] >= 0]
        line = [
            self.group.actions.read(self.guide.moves.actions(moves), i) for i in range(len(moves))
        ]
        value, depth = float(found.values[0, seat]), int(found.depths[0])
        return SearchResult(line[0], found.policies[0], value, found.visits[0], depth, line)

    def check_fit(self, group: SeatGroup) -> None:
        require_alike(self.group, group)

    def choose(self, turn: ActInput) -> ActOutput:
        guide = self.guide
        sights, memory = guide.look(turn.observations, turn.memory, turn.seats)
        found = self._ponder(sights, turn)
        sampling = not turn.greedy and not found.depths.any()
        moves = draw_from(found.policies, turn.streams) if sampling else found.actions
        return ActOutput(guide.moves.actions(moves), guide.remember(memory, moves))

    def analyse(self, turn: ActInput) -> PolicyValue:
        sights, _ = self.guide.look(turn.observations, turn.memory, turn.seats)
        found = self._ponder(sights, replace(turn, streams=turn.streams.copy()))
        odds = found.policies / found.policies.sum(axis=1, keepdims=True, dtype=float)
        values, searched = found.values[np.arange(len(sights)), turn.seats], found.depths.any()
        return PolicyValue(
            odds, found.actions, values, not searched, found=found if searched else None
        )

    def recall(self, memory: Array, actions: Array) -> Array:
        return self.guide.remember(memory, self.guide.moves.of(actions))

    def plan(
        self,
        sights: Array,
        legal: Array,
        streams: Array,
        style: SearchConfig,
        temperature: float | None = None,
        turn: ActInput | None = None,
    ) -> SearchOutput:
        """Search from `sights` [root]. The real rules need the `turn` that they are from."""
        guide, roots, nodes = self.guide, len(sights), style.simulations + 1
        at: list[Any] = []
        snapshot = None
        if not self.design.dynamics:
            assert turn is not None
            if turn.env is not None and turn.env.layout.hidden:
                raise UsageError(
                    "This game hides information, which a search would see. Give --simulations 0."
                )
            if turn.position is not None:
                at = [turn.position(each) for each in turn.copies.tolist()]
                if (rules := rules_of(turn.env)) is not None:
                    rules.vet()
            elif (snapshot := copywise_snapshot(turn.env)) is None:
                raise search_models.no_rules()
        compiled = self.design.dynamics or bool(at and isinstance(at[0], Board))

        def model(rows: slice) -> Model:
            start = guide, sights[rows], legal[rows], nodes
            if self.design.dynamics:
                return search_models.LearnedModel(*start)
            real = style.reward_weights, *start
            if snapshot is not None and turn is not None:
                return search_models.SnapshotSimulator(
                    turn.env, snapshot, turn.copies[rows], streams[rows], *real
                )
            if compiled:
                return search_models.BoardSimulator(at[rows], *real)
            return search_models.GameStateSimulator(at[rows], streams[rows], *real)

        def work(rows: slice) -> SearchOutput:
            span = _MIN_SPAN * guide.support.unit
            return search(model(rows), style, span, streams[rows], temperature)

        # Rows are independent, so no way of dividing them changes a result.
        shared = compiled and guide.is_worth_a_thread(roots)
        count = min(-(-roots * self._tree_bytes(style) // _LOT_BYTES), roots)
        size = -(-roots // (count + count % 2 * shared))
        lots = [slice(first, first + size) for first in range(0, roots, size)]
        try:
            if snapshot is not None and turn is not None:
                require_no_hidden_luck(turn.env, guide.moves)
            found = side_by_side(work, lots) if shared else [work(rows) for rows in lots]
        finally:
            if snapshot is not None:
                turn.env.restore(snapshot)  # type: ignore[union-attr]
        return found[0] if len(found) == 1 else SearchOutput.join(found)

    def require_room(self, style: SearchConfig) -> None:
        """Refuse a search whose tree could not be held."""
        what = f"A search of {style.simulations:,} simulations"
        require_memory(Need(what, self._tree_bytes(style), "Ask for fewer."))

    def state(self, spread: float | None = None) -> State:
        return {
            "kind": KIND,
            **saving.describe(self.group),
            "design": asdict(self.design),
            "style": asdict(self.style),
            "weights": saving.weights_of(self.guide.network),
            "observation_moments": self.guide.observations.state(),
            "support": self.guide.support._asdict(),
        }

    def restore(self, state: State) -> None:
        """Take the weights and statistics of an agent of the same form."""
        saving.load_weights(self.guide.network, state["weights"], self.design.code)
        self.guide.observations.restore(state["observation_moments"])
        self.guide.support = Support(**state["support"])

    @classmethod
    def from_state(cls, state: State, trust_code: bool = False) -> Self:
        """The agent that gave `state`. Any code that it names is run only with `trust_code`."""
        widths = {name: tuple(state["design"][name]) for name in ("hidden", "dynamics_hidden")}
        design = MuZeroConfig(**state["design"] | widths)
        saving.require_trust(design.code, trust_code)
        agent = cls(saving.group_of(state), design, SearchConfig(**state["style"]))
        agent.restore(state)
        return agent

    def _ponder(self, sights: Array, turn: ActInput) -> SearchOutput:
        legal = self.guide.moves.legal(turn.masks, len(sights))
        if self.style.simulations and (self.design.dynamics or self._has_rules(turn)):
            return self.plan(sights, legal, turn.streams, self.style, turn=turn)
        logits, values = self.guide.glance(sights, legal)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        best, none = odds.argmax(axis=1), np.zeros(odds.shape, np.int32)
        return SearchOutput(
            best, odds / odds.sum(1, keepdims=True), values, none, none[:, 0], best[:, None]
        )

    def _has_rules(self, turn: ActInput) -> bool:
        if turn.position is not None or copywise_snapshot(turn.env) is not None:
            return True
        if not self._has_said:
            self._has_said = True
            log.warning(
                "An `alphazero` agent searches the live game's rules. It has none here, so it uses "
                "its bare policy."
            )
        return False

    def _tree_bytes(self, style: SearchConfig) -> int:
        guide, learned = self.guide, self.design.dynamics
        # The size of a real position can only be guessed at.
        state = 4 * guide.network.state_size if learned else 2 * self.group.observations.bytes
        return (Tree.node_bytes(guide.moves.count, guide.seats) + state) * (style.simulations + 1)

    def _one_turn(
        self, observation: Any, memory: Any, mask: Any, seat: int, greedy: bool = True
    ) -> ActInput:
        seen, memories, seats = one_row(self.group, self.memory_size, observation, memory, seat)
        legal = one_mask(self.group, mask, seen)
        return ActInput(self.group, 0 * seats, seats, seen, legal, memories, self._stream, greedy)
