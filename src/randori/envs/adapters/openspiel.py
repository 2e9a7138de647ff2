"""The adapter for OpenSpiel's games, and their game states for search."""

import contextlib
import functools
import random
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyspiel
from gymnasium.spaces import Box, Discrete
from open_spiel.python.observation import make_observation

from randori.base.errors import BrokenEnvError, UsageError, unknown
from randori.base.types import Array
from randori.envs import chance, game_state
from randori.envs.adapters.python_games import ReplayableGame, StepWriter, seat_groups
from randori.envs.env import EnvSpec
from randori.envs.game_state import CHANCE, MAX_PLIES, OVER, HiddenChanceError, Rules

_Kind = pyspiel.GameType
_SIMULTANEOUS = int(pyspiel.PlayerId.SIMULTANEOUS)
# Games in which the board decides all that can follow. In others, such as Go, history may matter.
_MEMORYLESS = {"tic_tac_toe", "connect_four", "dots_and_boxes", "nim", "pig", "hex", "mnk", "catch"}
_PROBE_GAMES, _PROBE_MOVES = 30, 200
_SEED = "rng_seed"  # The parameter of a game that samples its own chance.


def load(name: str, arguments: Mapping[str, Any]) -> Any:
    """The game of this name, such as `pig(winscore=20)`, with more parameters in `arguments`."""
    short = name.partition("(")[0]
    if "python_" in name:
        import open_spiel.python.games  # noqa: F401  (It registers them.)
    if short not in (known := pyspiel.registered_names()):
        raise unknown("OpenSpiel game", short, known, "See pyspiel.registered_names().")
    with _explaining(f"OpenSpiel cannot load {name}"):
        parameters = pyspiel.game_parameters_from_string(name)
        parameters.pop("name")
        kind = next(each for each in pyspiel.registered_games() if each.short_name == short)
        for key, value in {**parameters, **arguments}.items():
            widen = type(value) is int and type(kind.parameter_specification.get(key)) is float
            parameters[key] = float(value) if widen else value
        return pyspiel.load_game(short, parameters)


@contextlib.contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        why = "a parameter has the wrong type" if isinstance(error, TypeError) else str(error)
        raise UsageError(f"{what}: {' '.join(why.split())[:300].removesuffix('.')}.") from None


class OpenSpielInfo:
    """The properties of an OpenSpiel game, read once and shared by its copies."""

    def __init__(self, game: Any) -> None:
        self.game, self.kind = game, game.get_type()
        kind, self.seats = self.kind, game.num_players()
        if kind.dynamics == _Kind.Dynamics.MEAN_FIELD:
            raise BrokenEnvError(f"{kind.short_name} is a mean-field game, which is not supported.")
        if not (kind.provides_information_state_tensor or kind.provides_observation_tensor):
            raise BrokenEnvError(
                f"OpenSpiel's {kind.short_name} has no tensors, so there is nothing for an agent "
                "to observe. Choose a game with an information-state or observation tensor."
            )
        self.tensor = (
            "information_state" if kind.provides_information_state_tensor else "observation"
        )
        with _explaining(f"OpenSpiel's {kind.short_name} cannot be played with these parameters"):
            game.new_initial_state()
            self.shape = tuple(getattr(game, f"{self.tensor}_tensor_shape")())
        self.hidden = kind.information == _Kind.Information.IMPERFECT_INFORMATION
        self.simultaneous = kind.dynamics == _Kind.Dynamics.SIMULTANEOUS
        # The rest draw from a generator of their own, which a clone of a state may share.
        self.repeatable = kind.chance_mode != _Kind.ChanceMode.SAMPLED_STOCHASTIC

    @property
    def is_built_in(self) -> bool:
        """Whether its name and parameters settle its rules: it is no Python, file or wrapper."""
        defaults = self.kind.parameter_specification
        wraps = "filename" in defaults or any(isinstance(each, dict) for each in defaults.values())
        return type(self.game).__module__.partition(".")[0] == "pyspiel" and not wraps

    @functools.cached_property
    def has_hidden_chance(self) -> bool:
        """Whether it draws other than at chance nodes, so that a cloned state knows the draws."""

        def transcript(seed: int) -> list[Any]:
            position: OpenSpielState = OpenSpielState(self, self.game.new_initial_state())
            rng, seen = random.Random(seed), list[Any]()
            while (mover := position.mover()) != OVER and len(seen) < _PROBE_MOVES:
                obs = position.observation().tobytes() if mover != CHANCE else None
                if not (legal := position.legal()):
                    break
                position = position.after(rng.choice(legal))
                seen.append((mover, obs, legal, list(map(position.payoff, range(self.seats)))))
            return seen

        if not self.repeatable or self.is_built_in:
            return not self.repeatable
        return any(transcript(seed) != transcript(seed) for seed in range(_PROBE_GAMES))

    def check_searchable(self) -> None:
        """As in `Rules`."""
        if self.has_hidden_chance:
            raise HiddenChanceError(
                f"The same moves gave a different game of {self.kind.short_name}, so it has "
                "randomness that a search would foresee. Draw random numbers only at chance "
                "nodes, or use `muzero` or a player that does not search."
            )

    def new_state(self, seed: int) -> Any:
        """A first state. A game's own generator follows `seed`, unless the user has seeded it."""
        if not self.repeatable and self.is_built_in:
            parameters, defaults = self.game.get_parameters(), self.kind.parameter_specification
            if _SEED in defaults and parameters.get(_SEED, defaults[_SEED]) == defaults[_SEED]:
                parameters[_SEED] = seed % 2**31
                return pyspiel.load_game(self.kind.short_name, parameters).new_initial_state()
        return self.game.new_initial_state()

    def observe(self, state: Any, seat: int) -> Array:
        """What `seat` sees."""
        if (observer := self._observer) is not None:
            observer.set_from(state, seat)
            return self._written.copy()
        features = getattr(state, f"{self.tensor}_tensor")(seat)
        return np.array(features, np.float32).reshape(self.shape)

    @functools.cached_property
    def _written(self) -> Array:
        return np.reshape(self._observer.tensor, self.shape)

    @functools.cached_property
    def _observer(self) -> Any:
        """A writer of the observation tensor into an array, which is far quicker than a list."""
        is_usable = self.is_built_in and not self.hidden and self.tensor == "observation"
        return make_observation(self.game) if is_usable else None

    def text(self, state: Any, seat: int | None) -> str:
        """As in `TextRenderable`."""
        if seat is None or not self.hidden:
            return str(state).rstrip()
        if self.kind.provides_information_state_string:
            return str(state.information_state_string(seat))
        return str(state.observation_string(seat)) if self.kind.provides_observation_string else ""

    def is_public(self, state: Any, action: int, viewer: int) -> bool:
        """As in `Presentable`. That is so if `viewer` could tell each legal action from the rest.

        A forced move may say what the mover holds, so it counts as secret.
        """
        if state.is_simultaneous_node() or not self.kind.provides_information_state_string:
            return False
        legal = state.legal_actions()
        seen = {state.child(each).information_state_string(viewer) for each in legal}
        return self.repeatable and len(seen) == len(legal) > 1

    def chance_events(self, state: Any) -> list[str]:
        """As in `Presentable`."""
        history = state.full_history()
        if not history or history[-1].player != CHANCE or self.simultaneous or not self.repeatable:
            return []
        again, names = self.game.new_initial_state(), list[str]()
        for move in history:
            is_chance = move.player == CHANCE
            names = [*names, again.action_to_string(CHANCE, move.action)] if is_chance else []
            again.apply_action(move.action)
        return names


class OpenSpielState:
    """A `GameState`. At a simultaneous node, `chosen` holds the actions of the first seats."""

    __slots__ = (
        *("_at_once", "_chosen", "_mover", "_span", "_spiel", "_state"),
        *("_children", "_observation"),
    )

    def __init__(self, spiel: OpenSpielInfo, state: Any, chosen: tuple[int, ...] = ()) -> None:
        while (player := state.current_player()) == _SIMULTANEOUS:
            if len(chosen) == spiel.seats:
                state = state.clone()
                state.apply_actions(chosen)
                chosen = ()
            elif state.legal_actions(len(chosen)):
                break
            else:
                chosen = (*chosen, 0)
        self._spiel, self._state, self._chosen = spiel, state, chosen
        self._at_once = player == _SIMULTANEOUS
        self._mover: int = len(chosen) if self._at_once else max(player, OVER)
        self._span = chance.CERTAIN
        self._children: dict[int, OpenSpielState] = {}
        self._observation: Array | None = None

    def mover(self) -> int:
        return self._mover

    def legal(self) -> Sequence[int]:
        if self._mover == CHANCE:
            return [outcome for outcome, _ in self._state.chance_outcomes()]
        actions: list[int] = self._state.legal_actions(self._mover)
        return actions

    def chances(self) -> Sequence[float]:
        return [prob for _, prob in self._state.chance_outcomes()]

    def after(self, action: int) -> "OpenSpielState":
        if self._at_once:
            return OpenSpielState(self._spiel, self._state, (*self._chosen, action))
        return OpenSpielState(self._spiel, self._state.child(action))

    def sample(self, action: int, draw: float) -> "OpenSpielState":
        try:
            position = self.after(action)
            if position._mover != CHANCE:
                return position
            state, choices = position._state, [0.0] * chance.CHANCE_SIZE
            chance.begin(choices, draw)
            while state.is_chance_node():
                outcomes, probs = _listed_outcomes(state)
                state.apply_action(outcomes[chance.pick_weighted(choices, probs)])
        except Exception as error:
            raise self._failure([*self._state.history(), action], error) from error
        position = OpenSpielState(self._spiel, state)
        position._span = chance.span_of(choices)
        return position

    def expand(self, action: int, draw: float) -> "OpenSpielState":
        """`sample`, but a move with no chance in it is kept, for the next search to find."""
        child = self._children.get(action)
        if child is None:
            child = self.sample(action, draw)
            if child._span is chance.CERTAIN:
                self._children[action] = child
        return child

    def kept_child(self, action: int) -> "OpenSpielState | None":
        """The position that `expand` has kept for `action`, if any."""
        return self._children.get(action)

    def resample(self, draw: float) -> "OpenSpielState":
        if not self._spiel.hidden:
            return self
        choices = [0.0] * chance.CHANCE_SIZE
        chance.begin(choices, draw)
        try:
            uniform = functools.partial(chance.pick_real, choices)
            state = self._state.resample_from_infostate(self._mover, uniform)
        except pyspiel.SpielError:
            raise UsageError(
                f"OpenSpiel's {self._spiel.kind.short_name} cannot deal its hidden information "
                "again, which `ismcts` needs. Use another player."
            ) from None
        return OpenSpielState(self._spiel, state)

    def _failure(self, moves: list[int], error: Exception) -> BrokenEnvError:
        return game_state.failure_in_search(self._spiel.kind.short_name, moves, None, error)

    def span(self) -> chance.Span:
        return self._span

    @property
    def returns(self) -> Sequence[float]:
        """Each seat's `payoff`."""
        returns: list[float] = self._state.returns()
        return returns

    def payoff(self, seat: int) -> float:
        return float(self._state.player_return(seat))

    def playout(self, rng_states: Array, row: int) -> "OpenSpielState":
        state, rng = self._state.clone(), game_state.generator(rng_states, row)
        try:
            for _ in range(MAX_PLIES):
                if (player := state.current_player()) < CHANCE:
                    return OpenSpielState(self._spiel, state)
                state.apply_action(
                    _outcome(state, rng) if player == CHANCE else rng.choice(state.legal_actions())
                )
        except Exception as error:
            raise self._failure(state.history(), error) from error
        raise game_state.endless()

    def observation(self) -> Array:
        if self._observation is None:
            self._observation = self._spiel.observe(self._state, self._mover)
        return self._observation

    def action_name(self, action: int) -> str:
        return str(self._state.action_to_string(self._mover, action))

    def knowledge(self) -> Hashable:
        spiel, state = self._spiel, self._state
        if spiel.hidden:
            return str(state.information_state_string(self._mover))
        if spiel.kind.short_name not in _MEMORYLESS:
            return tuple(state.history())
        seen = self.observation().tobytes()
        return str(state), seen, state.move_number(), tuple(state.returns())


class OpenSpielGame(ReplayableGame):
    """One copy of a game. Chance is drawn from the episode's seed, before anyone observes."""

    shows_own_view = True
    _state: Any

    def __init__(self, spiel: OpenSpielInfo) -> None:
        self._spiel = spiel
        self._position: OpenSpielState | None = None  # The present one, if it has been made.

    def layout(self) -> EnvSpec:
        spiel = self._spiel
        spaces = Box(-np.inf, np.inf, spiel.shape), Discrete(spiel.game.num_distinct_actions())
        return EnvSpec(
            seat_groups([spaces] * spiel.seats, separate_masks=True),
            hidden=spiel.hidden,
            cooperative=spiel.kind.utility == _Kind.Utility.IDENTICAL,
        )

    def rules(self) -> Rules | None:
        spiel, game = self._spiel, self._spiel.game
        if spiel.hidden and not spiel.kind.provides_information_state_string:
            return None
        return Rules(
            lambda: OpenSpielState(spiel, game.new_initial_state()),
            spiel.simultaneous,
            game.min_utility(),
            game.max_utility(),
            spiel.check_searchable,
            can_resample=spiel.hidden,
        )

    def position(self) -> OpenSpielState:
        if self._position is None:
            self._position = OpenSpielState(self._spiel, self._state.clone())
        return self._position

    def episode(self) -> list[int]:
        return list(self._state.history())

    def position_after(self, episode: list[int]) -> OpenSpielState:
        known = self._state.history()
        if known != episode[: len(known)]:
            self._state, known = self._spiel.game.new_initial_state(), []
            self._position = None
        for action in episode[len(known) :]:
            self._state.apply_action(action)
            self._position = self._position and self._position.kept_child(action)
        return self.position()

    def start(self, seed: int, reseed: bool, writer: StepWriter) -> None:
        self._state, self._rng = self._spiel.new_state(seed), random.Random(seed)
        self._paid = [0.0] * self._spiel.seats
        self._position = None
        writer.alive[:] = True
        self._advance_to_mover(writer)

    def step(self, actions: dict[int, Any], writer: StepWriter) -> None:
        state = self._state
        if state.is_simultaneous_node():
            state.apply_actions([actions.get(seat, 0) for seat in range(self._spiel.seats)])
            self._position = None
        else:
            for action in actions.values():
                state.apply_action_with_legality_check(action)
                self._position = self._position and self._position.kept_child(action)
        self._advance_to_mover(writer)
        # Some games pay along the way, even at chance nodes. Returns hold all of that.
        if (returns := state.returns()) != self._paid:
            for seat, (now, before) in enumerate(zip(returns, self._paid, strict=True)):
                writer.add_reward(seat, now - before)
            self._paid = returns

    def text(self, seat: int | None) -> str:
        return self._spiel.text(self._state, seat)

    def action_name(self, seat: int, action: int) -> str:
        return str(self._state.action_to_string(seat, action))

    def is_public(self, action: int, viewer: int) -> bool:
        return self._spiel.is_public(self._state, action, viewer)

    def chance_events(self) -> list[str]:
        return self._spiel.chance_events(self._state)

    def _advance_to_mover(self, writer: StepWriter) -> None:
        spiel, state = self._spiel, self._state
        while state.is_chance_node():
            state.apply_action(_outcome(state, self._rng))
        if state.is_terminal():
            return
        movers = range(spiel.seats) if state.is_simultaneous_node() else [state.current_player()]
        for seat in movers:
            if legal := state.legal_actions(seat):
                writer.request_one_of(seat, spiel.observe(state, seat), legal)


def _listed_outcomes(state: Any) -> tuple[Sequence[int], Sequence[float]]:
    if not (listed := state.chance_outcomes()):
        raise BrokenEnvError("A chance node has no outcomes. Check the game's parameters.")
    outcomes, probs = zip(*listed, strict=True)
    return outcomes, probs


def _outcome(state: Any, rng: random.Random) -> int:
    return int(rng.choices(*_listed_outcomes(state))[0])
