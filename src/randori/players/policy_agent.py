"""A trained policy, with everything that it needs in order to act."""

import contextlib
import math
import secrets
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch

from randori.base.errors import UsageError, brief
from randori.base.types import Array, State
from randori.envs import masks, spaces
from randori.envs.shape import Group
from randori.maths.statistics import Moments
from randori.maths.streams import Purpose, derive
from randori.nets.network import Inputs
from randori.players.agent import Agent
from randori.players.design import Design, build_network, seeded
from randori.players.player import Appraisal, Turn
from randori.players.policy import Draw, Policy, Question

_KIND = "actor-critic"


class PolicyAgent(Policy, Agent):
    """One policy and its value function, for seats with equal spaces."""

    def __init__(self, group: Group, design: Design, seed: int = 0) -> None:
        super().__init__(group, design)
        self.returns = Moments.initial(1)  # The network's values are standardised by these.
        # A policy that fills several seats is told which one it is in.
        self._seat_features = np.zeros((max(group.seats) + 1, len(group.seats)), np.float32)
        self._seat_features[group.seats, range(len(group.seats))] = 1
        seats = len(group.seats) if len(group.seats) > 1 else 0
        offered = {
            "shape": self.observations.shapes(),
            "observation_space": self.lens.form.space,
            "action_space": group.action_space,
        }
        with seeded(seed):
            self.network = build_network(design, self.observations, seats, self.head, offered)
        self._remember(self.network.memory_size)
        self.seed(secrets.randbits(64))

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
        observations, memories, seats = self._one_row(observation, memory, seat)
        legal = self._one_mask(mask, observations)
        choice = self.choose(
            Turn(self.group, 0 * seats, seats, observations, legal, memories, self._stream, greedy)
        )
        after = choice.memory[0] if self.memory_size else None
        return self.group.actions.read(choice.actions, 0), after

    def probabilities(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> Any:
        if not self.group.actions.choices:
            raise UsageError("This agent's actions are continuous, so have no probabilities.")
        observations, memories, seats = self._one_row(observation, memory, seat)
        inputs = self._read(observations, memories, seats)
        return self._actions.by_choice(self._odds(inputs, self._one_mask(mask, observations))[0])

    def value(self, observation: Any, memory: Array | None = None, seat: int = 0) -> float:
        return float(self.values(self._read(*self._one_row(observation, memory, seat)))[0])

    def draw(self, question: Question) -> Draw:
        views, memory, seats, legal, streams, greedy = question
        outputs, after = self.network.infer_policy(self.inputs(views, memory, seats))
        return Draw(*self.head.sample(outputs, legal, streams, greedy), after)

    def appraise(self, turn: Turn) -> Appraisal:
        inputs = self._read(turn.observations, turn.memory, turn.seats)
        odds = self._odds(inputs, turn.masks)
        return Appraisal(odds, odds.argmax(axis=1), self.values(inputs))

    def inputs(self, views: Array, memory: Array, seats: Array) -> Inputs:
        """What the network reads. Only its own first columns of `memory` are used."""
        numbers, images = self.observations.encode(views)
        if len(self.group.seats) > 1:
            numbers = np.concatenate([numbers, self._seat_features[seats]], axis=1)
        return Inputs(numbers, images, memory[:, : self.network.memory_size])

    def values(self, inputs: Inputs) -> Array:
        """Values [row] in the environment's reward units."""
        values: Array = self.network.infer_values(inputs) * self.returns.scale + self.returns.mean
        return values

    def state(self, spread: float | None = None) -> State:
        tensors = self.network.state_dict()
        if spread is not None:
            tensors["head.log_stds"] = torch.full_like(tensors["head.log_stds"], math.log(spread))
        return {
            "kind": _KIND,
            "seats": list(self.group.seats),
            "masked": self.group.masked,
            "observation_space": spaces.describe(self.group.observation_space),
            "action_space": spaces.describe(self.group.action_space),
            "design": asdict(self.design),
            "weights": {name: tensor.numpy(force=True).copy() for name, tensor in tensors.items()},
            "observation_moments": asdict(self.observations.moments),
            "return_moments": asdict(self.returns),
        }

    def restore(self, state: State) -> None:
        """Take the weights and statistics of an agent of the same form."""
        weights = {name: torch.from_numpy(array) for name, array in state["weights"].items()}
        try:
            self.network.load_state_dict(weights)
        except RuntimeError as error:
            why = " ".join(str(error).partition("\n")[2].split())[:200]
            raise UsageError(
                f"The saved weights do not fit {self.design.code or 'this network'}, which must "
                f"have changed since. Put it back as it was. ({why})"
            ) from None
        self.observations.adopt(Moments(**state["observation_moments"]))
        self.returns = Moments(**state["return_moments"])

    @classmethod
    def from_state(cls, state: State, trust_code: bool = False) -> Self:
        """The agent that gave `state`. Any code that it names is run only with `trust_code`."""
        if state["kind"] != _KIND:
            raise UsageError(f"This Randori has no agent of kind {state['kind']!r}. Upgrade it.")
        design = Design(**{**state["design"], "hidden": tuple(state["design"]["hidden"])})
        if design.code is not None and not trust_code:
            raise UsageError(
                f"Loading this agent would run the code in {design.code!r}. If you trust that "
                "file and the agent, pass --trust-code (trust_code=True)."
            )
        agent = cls(group_of(state), design)
        agent.restore(state)
        return agent

    def _read(self, observations: Array, memory: Array, seats: Array) -> Inputs:
        return self.inputs(self.look(observations, memory)[0], memory, seats)

    def _odds(self, inputs: Inputs, legal: Array | None) -> Array:
        outputs, _ = self.network.infer_policy(inputs)
        log_probs = self.network.head.log_probs(
            torch.from_numpy(outputs).double(), None if legal is None else torch.from_numpy(legal)
        )
        return log_probs.exp().numpy()

    def _one_row(self, observation: Any, memory: Any, seat: int) -> tuple[Array, Array, Array]:
        if seat not in self.group.seats:
            raise UsageError(f"The agent plays seats {self.group.seats}, not {brief(seat)}.")
        form = self.group.observations
        expected = f"Expected one finite observation from {spaces.show(form.space)}"
        rows = form.zeros(1)
        try:
            form.write(rows[0, ...], observation)
        except UsageError as error:
            raise UsageError(f"{expected}. {error}") from None
        if form.find_invalid(rows):
            raise UsageError(f"{expected}, not {brief(observation)}.")
        return rows, self._one_memory(memory), np.array([seat])

    def _one_memory(self, memory: Any) -> Array:
        if memory is None:
            return np.zeros((1, self.memory_size), np.float32)
        with contextlib.suppress(TypeError, ValueError):
            rows = np.array(memory, np.float32)[None]
            if rows.shape == (1, self.memory_size) and np.isfinite(rows).all():
                return rows
        raise UsageError(
            "`memory` must be None at the start of an episode, and then what this agent's act() "
            f"last returned, not {brief(memory)}."
        )

    def _one_mask(self, mask: Any, observations: Array) -> Array | None:
        actions = self.group.actions
        if mask is None and self.group.masked:
            if not masks.in_observation(self.group.observations):
                raise UsageError("The agent was trained with masks: pass `mask=`.")
            mask = self.group.observations.read(observations, 0)[masks.KEY]
        if mask is None:
            return None
        if not actions.choices:
            raise UsageError("This agent's actions are continuous, so cannot be masked.")
        legal = masks.flatten(actions, mask)[None]
        if not actions.playable(legal)[0]:
            raise UsageError(f"A mask needs one at least true for each choice, not {brief(mask)}.")
        return legal


def group_of(state: State) -> Group:
    """The seats and spaces of a saved agent."""
    return Group(
        tuple(state["seats"]),
        spaces.rebuild(state["observation_space"]),
        spaces.rebuild(state["action_space"]),
        state["masked"],
    )
