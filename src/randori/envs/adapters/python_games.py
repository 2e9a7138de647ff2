"""The `Env` that steps multi-agent games written in Python, one copy at a time."""

import abc
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from randori.base.errors import BrokenEnvError, UsageError, brief
from randori.base.types import Array, State
from randori.envs import masks, reward_components
from randori.envs.adapters.calls import attribute_of, raise_if_int_used_as_numpy
from randori.envs.adapters.search_processes import SearchProcesses
from randori.envs.adapters.values import as_array, as_info, as_reward, numeric_fields
from randori.envs.board import Board
from randori.envs.env import Env, EnvSpec, NotRestoredError, SeatGroup, Step, Symmetry
from randori.envs.game_state import GameState, Rules
from randori.envs.space_spec import SpaceSpec
from randori.maths.rng import bits

MAX_SEATS = 1000


class StepWriter:
    """A game's writer of its own rows of a `Step`. Whatever it is given is copied at once."""

    def __init__(self, env_spec: EnvSpec, step: Step, copy: int) -> None:
        self._step = step
        self._copy = copy
        self._components = env_spec.components
        self.alive, self.acting = step.alive[copy], step.acting[copy]  # [seat]
        # Each seat's group, the group's index, and the seat's place in it.
        self.places = [(env_spec.group_of(s), *env_spec.place_of(s)) for s in range(env_spec.seats)]

    def request_action(self, seat: int, observation: Any, mask: Any = None) -> None:
        """Make `seat` act next. Without a `mask`, every action is legal."""
        group, index, member = self.places[seat]
        self.alive[seat] = self.acting[seat] = True
        group.observations.write(
            self._step.observations[index][self._copy, member, ...], observation
        )
        if (legal := self._step.masks[index]) is not None:
            legal[self._copy, member] = True if mask is None else masks.flatten(group.actions, mask)
        elif mask is not None and group.actions.choices:
            raise masks.late_mask_error()

    def request_one_of(self, seat: int, observation: Any, legal: Sequence[int]) -> None:
        """`request_action` for a masked `Discrete` space, given the `legal` actions."""
        self.request_action(seat, observation)
        _, index, member = self.places[seat]
        mask = self._step.masks[index][self._copy, member]  # type: ignore[index]
        mask.fill(False)
        mask.put(legal, True)

    def last_observation(self, seat: int) -> Any:
        """The observation with which `seat` was last asked."""
        group, index, member = self.places[seat]
        return group.observations.read(self._step.observations[index][self._copy], member)

    def add_reward(self, seat: int, reward: Any) -> None:
        """Add to what `seat` earns in this step."""
        if type(reward) not in (int, float) or reward:
            self._step.rewards[self._copy, seat] += as_reward(reward)

    def add_components(self, info: Any, seat: int | None = None) -> None:
        """Add the reward components in `info`: one seat's, or else a list of every seat's."""
        if self._components:
            paid = self._step.components[self._copy, slice(None) if seat is None else seat]
            reward_components.add_paid(paid, self._components, as_info(info))

    def end(self, seat: int, final_obs: Any = None, mask: Any = None) -> None:
        """End the agent episode of `seat`. It is truncated if there is a `final_obs`."""
        self.alive[seat] = False
        if final_obs is None:
            self._step.terminated[self._copy, seat] = True
            return
        group, index, member = self.places[seat]
        self._step.truncated[self._copy, seat] = True
        finals = self._step.final_observations[index]
        group.observations.write(finals[self._copy, member, ...], final_obs)
        if (legal := self._step.final_masks[index]) is not None:
            legal[self._copy, member] = masks.flatten_final(group.actions, mask)

    def set_final_mover(self, seat: int) -> None:
        """Record that `seat` would have moved next, but for a truncation in this step."""
        self._step.final_movers[self._copy] = seat

    def add_info(self, info: Any, prefix: str = "") -> None:
        """Report the numbers in `info`."""
        if info is not None and self._step.infos:
            self._step.infos[self._copy].update(numeric_fields(info, prefix))


class PythonGame(abc.ABC):
    """One copy of a game. Its episode is over when a step asks no seat to act."""

    metadata: Mapping[str, Any] = {}  # As Gymnasium has it.
    parts: Sequence[object] = ()  # Of the environment that it steps, as in `GymCopies`.
    mistake: str | None = None  # One that play has shown in its environment, and that it corrects.
    shows_own_view = False  # Whether its `text` for a seat is only what that seat may see.

    @abc.abstractmethod
    def layout(self) -> EnvSpec:
        """The game's spec. Finding it may disturb the game."""

    @abc.abstractmethod
    def start(self, seed: int, reseed: bool, writer: StepWriter) -> None:
        """Begin an episode. Unless `reseed`, it may go on with its own generator instead."""

    @abc.abstractmethod
    def step(self, actions: dict[int, Any], writer: StepWriter) -> None:
        """Apply the action of each seat that was asked."""

    def state(self) -> Any:
        """The global state, if its spec has a space for one."""
        raise NotImplementedError

    def text(self, seat: int | None) -> str | None:
        """As in `TextRenderable`."""
        return None

    def action_name(self, seat: int, action: int) -> str | None:
        """As in `TextRenderable`."""
        return None

    def board(self) -> Board | None:
        """As in `Presentable`."""
        return None

    def is_public(self, action: int, viewer: int) -> bool:
        """As in `Presentable`."""
        return False

    def chance_events(self) -> list[str]:
        """As in `Presentable`."""
        return []

    def picture(self) -> Array:
        """As in `Renderable`."""
        raise UsageError("This game renders only text. Use --render in place of --video.")


class PythonGameVector(Env):
    """A list of games, stepped in turn. Like `GymCopies`, it steps only the first `own`."""

    def __init__(self, matches: Sequence[PythonGame], sample: PythonGame | None = None) -> None:
        """The spec is found by disturbing `sample`, or else the first."""
        self.matches, self.copies = matches, len(matches)
        self.layout = (sample or matches[0]).layout()
        self.own = self.copies
        self.parts = matches[0].parts
        self.frames_per_second = matches[0].metadata.get("render_fps") or 30
        self.render_modes = matches[0].metadata.get("render_modes") or ()
        self.latest = Step.allocate(self.layout, self.copies)
        self._writers = [StepWriter(self.layout, self.latest, copy) for copy in range(self.copies)]
        self._rng_states = np.zeros(self.copies, np.uint64)
        self._playing = np.zeros(self.copies, bool)
        self._restarts = True
        self._revealed = False

    def reset(self, seeds: Array) -> Step:
        self._rng_states[:] = seeds
        self._playing[:] = True
        self._restarts = True
        self.latest.clear_outcome()
        for copy in range(self.own):
            self._start(copy, self._draw_seed(copy), reseed=True)
        return self.latest

    def step(self, actions: Sequence[Array]) -> Step:
        step = self.latest
        step.clear_outcome()
        step.infos.extend({} for _ in range(self.copies))
        for copy in np.flatnonzero(self._playing[: self.own]).tolist():
            writer = self._writers[copy]
            seat_actions = {}
            for seat in writer.acting.nonzero()[0].tolist():
                group, index, member = writer.places[seat]
                seat_actions[seat] = group.actions.read(actions[index][copy], member)
            self._advance(copy, seat_actions)
            if True in writer.acting.tolist():
                self._write_state(copy, step.states)
            else:
                step.finished[copy] = True
                if self._revealed and step.truncated[copy].any():
                    self._write_state(copy, step.final_states)
                step.terminated[copy] |= writer.alive
                writer.alive[:] = False
                self._playing[copy] = self._restarts
                if self._restarts:
                    self._start(copy, self._draw_seed(copy), reseed=False)
        return step

    def pause(self, copies: Array) -> None:
        self.latest.alive[copies] = self.latest.acting[copies] = self._playing[copies] = False

    def reveal(self) -> None:
        self._revealed = True

    def stop_restarting(self) -> None:
        self._restarts = False

    def text(self, copy: int, seat: int | None) -> str | None:
        game = self.matches[copy]
        return game.text(seat) if game.shows_own_view or self.layout.shows_all(seat) else None

    def action_name(self, copy: int, seat: int, action: int) -> str | None:
        return self.matches[copy].action_name(seat, action)

    def board(self, copy: int) -> Board | None:
        return self.matches[copy].board()

    def is_public(self, copy: int, action: int, viewer: int) -> bool:
        return self.matches[copy].is_public(action, viewer)

    def chance_events(self, copy: int) -> list[str]:
        return self.matches[copy].chance_events()

    def render(self, copy: int) -> Array:
        return self.matches[copy].picture()

    def _draw_seed(self, copy: int) -> int:
        return int(bits(self._rng_states, copy)) >> 11  # JSON holds 53 bits exactly.

    def _start(self, copy: int, seed: int, reseed: bool) -> None:
        writer = self._writers[copy]
        writer.alive[:] = writer.acting[:] = False
        self.matches[copy].start(seed, reseed, writer)
        self._write_state(copy, self.latest.states)

    def _write_state(self, copy: int, states: Array | None) -> None:
        if self._revealed and states is not None and self.layout.states is not None:
            state = self.matches[copy].state()
            try:
                self.layout.states.write(states[copy, ...], state)
            except BrokenEnvError as error:
                why = str(error).replace("observation", "state")
                raise BrokenEnvError(f"state() does not fit `state_space`. {why}") from None

    def _advance(self, copy: int, actions: dict[int, Any]) -> None:
        writer = self._writers[copy]
        writer.acting[:] = False
        try:
            self.matches[copy].step(actions, writer)
        except AttributeError as error:
            raise_if_int_used_as_numpy(error)
            raise


class ReplayableGame(PythonGame):
    """A game with discrete actions, whose episode follows from its seed and its actions."""

    @abc.abstractmethod
    def rules(self) -> Rules | None:
        """As in `HasRules`."""

    @abc.abstractmethod
    def position(self) -> GameState:
        """The current game state, if it has rules."""

    @abc.abstractmethod
    def episode(self) -> Any:
        """What decides the episode so far, as plain data."""

    @abc.abstractmethod
    def position_after(self, episode: Any) -> GameState:
        """Go to where the copy stands whose `episode` this is, and return that position."""

    def symmetries(self) -> list[Symmetry]:
        """As in `Symmetric`."""
        return []


class ReplayableGameVector(PythonGameVector):
    """A list of games that is restored by replaying each episode's seed and actions."""

    matches: Sequence[ReplayableGame]

    def __init__(self, matches: Sequence[ReplayableGame]) -> None:
        super().__init__(matches)
        self.rules = matches[0].rules()
        self.search_processes: SearchProcesses | None = None  # Its opener's to give, and to close.
        self._seeds = [0] * self.copies
        self._histories: list[list[dict[int, int]]] = [[] for _ in matches]

    def position(self, copy: int) -> GameState:
        return self.matches[copy].position()

    def symmetries(self) -> list[Symmetry]:
        return self.matches[0].symmetries()

    def snapshot(self) -> State:
        return {
            "streams": self._rng_states.copy(),
            "seeds": list(self._seeds),
            "histories": [[list(each.items()) for each in steps] for steps in self._histories],
            "seen": self._digest(),
        }

    def restore(self, snapshot: State) -> Step:
        if "histories" not in snapshot:  # The game was then small enough to be listed.
            raise NotRestoredError
        self.reset(snapshot["streams"])
        self._rng_states[:] = snapshot["streams"]
        for copy, history in enumerate(snapshot["histories"]):
            self._start(copy, snapshot["seeds"][copy], reseed=True)
            for actions in map(dict, history):
                self._require_playable(copy, actions)
                self._advance(copy, actions)
        self.latest.clear_outcome()
        if self._digest() != snapshot["seen"]:
            raise NotRestoredError
        return self.latest

    def _start(self, copy: int, seed: int, reseed: bool) -> None:
        self._seeds[copy], self._histories[copy] = seed, []
        super()._start(copy, seed, reseed)

    def _advance(self, copy: int, actions: dict[int, Any]) -> None:
        self._histories[copy].append(actions)
        super()._advance(copy, actions)

    def _require_playable(self, copy: int, actions: dict[int, int]) -> None:
        legal, acting = self.latest.masks[0], self.latest.acting[copy]
        assert legal is not None
        if list(actions) != np.flatnonzero(acting).tolist():
            raise NotRestoredError
        if not all(legal[copy, seat, action] for seat, action in actions.items()):
            raise NotRestoredError

    def _digest(self) -> str:
        step = self.latest
        seen = step.observations[0][step.acting]
        parts = [step.acting, *self.layout.groups[0].observations.parts(seen)]
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def seat_groups(
    spaces: Sequence[tuple[Space[Any], Space[Any]]], separate_masks: bool
) -> tuple[SeatGroup, ...]:
    """Groups for seats with these observation and action spaces.

    Discrete actions are masked if the observations hold a mask, or if there are `separate_masks`.
    """
    if not 1 <= len(spaces) <= MAX_SEATS:
        raise BrokenEnvError(f"A game may have 1 to {MAX_SEATS:,} seats, not {len(spaces):,}.")
    groups: list[SeatGroup] = []
    left = list(range(len(spaces)))
    while left:
        seats = tuple(seat for seat in left if seat == left[0] or spaces[seat] == spaces[left[0]])
        plain = SeatGroup(seats, *spaces[seats[0]])
        masked = separate_masks or masks.in_observation(plain.observations)
        groups.append(SeatGroup(seats, *spaces[seats[0]], masked and bool(plain.actions.choices)))
        left = [seat for seat in left if seat not in seats]
    return tuple(groups)


def hidden_by(env: Any, seats: int) -> bool | None:
    """Whether a user's game hides information, or None if it has several seats and does not say."""
    said = attribute_of(env, "perfect_information")
    if isinstance(said, bool | np.bool_ | int):
        return not said
    return None if seats > 1 else False


def with_state(env_spec: EnvSpec, env: Any, method: Callable[[], Any] | None) -> EnvSpec:
    """`env_spec` with the space of what `method`, the `state` of an `env` that was reset, gives.

    It is the `state_space` that is declared, or else a Box of the first state's shape. Most
    algorithms never read a state, so a fault in one is only noted.
    """
    space = attribute_of(env, "state_space")
    try:
        first = None if method is None else method()
        if first is None:
            return env_spec
        if not isinstance(space, Space):
            if as_array(first).dtype.kind not in "biuf":
                raise BrokenEnvError(f"Without a `state_space`, {brief(first)} must be numbers.")
            space = Box(-np.inf, np.inf, as_array(first).shape)
        return replace(env_spec, state_space=SpaceSpec(space, "observation").space)
    except NotImplementedError:
        return env_spec
    except BrokenEnvError as error:
        why = str(error).replace("observation", "state")
    except Exception as error:
        why = f"It raised {brief(error)}."
    return replace(env_spec, state_error=f"The environment's state() cannot be used. {why}")


def find_mask(*holders: Any) -> Any:
    """The mask in the first of an observation and an info that has one, or None."""
    found = (each[masks.KEY] for each in holders if isinstance(each, Mapping) and masks.KEY in each)
    return next(found, None)
