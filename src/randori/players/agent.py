"""A trained policy, with everything that it needs in order to act."""

import secrets
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch

from randori.base.errors import UsageError, brief
from randori.base.types import Array, State
from randori.envs import spaces
from randori.envs.shape import Group
from randori.maths.statistics import Moments
from randori.maths.streams import Purpose, derive
from randori.nets.actor_critic import ActorCritic
from randori.nets.heads import Categorical
from randori.players.codecs import ActionCodec, ObservationCodec
from randori.players.player import Choice, Turn

_KIND = "actor-critic"


@dataclass(frozen=True)
class Design:
    """The choices that fix an agent's form."""

    hidden: tuple[int, ...]
    activation: str
    shared_network: bool
    normalise_observations: bool


class Agent:
    """A policy and a value function, with their spaces and statistics. Get one from `load`.

    Acting changes none of these. `act`, `probabilities` and `value` take one observation, just as
    the environment gives it, and a mask is true where an action is legal.
    """

    memory_size = 0

    def __init__(self, group: Group, design: Design) -> None:
        self.group, self.design = group, design
        self.observations = ObservationCodec(group.observation_space, design.normalise_observations)
        self.returns = Moments.initial(1)  # The network's values are standardised by these.
        self._actions = ActionCodec(group.action_space)
        # A policy that fills several seats is told which one it is in.
        self._seat_features = np.zeros((max(group.seats) + 1, len(group.seats)), np.float32)
        self._seat_features[group.seats, range(len(group.seats))] = 1
        features = self.observations.features + (len(group.seats) if len(group.seats) > 1 else 0)
        self.network = ActorCritic(
            features, self._actions.head(), design.hidden, design.activation, design.shared_network
        )
        self.seed(secrets.randbits(64))

    def seed(self, seed: int) -> None:
        """Make the actions that `act` samples from here on repeatable."""
        self._stream = np.array([derive(seed, Purpose.PLAYERS)], np.uint64)

    def act(
        self,
        observation: Any,
        memory: Array | None = None,
        mask: Any = None,
        seat: int = 0,
        greedy: bool = False,
    ) -> tuple[Any, Array | None]:
        """An action, and the memory to pass with this episode's next observation."""
        outputs = self.network.infer_outputs(self._one_row(observation, seat))
        samples, _ = self.network.head.sample(outputs, self._one_mask(mask), self._stream, greedy)
        actions = self._actions.decode(samples)
        return actions.item() if spaces.choices(self.group.action_space) else actions[0, ...], None

    def probabilities(
        self, observation: Any, memory: Array | None = None, mask: Any = None, seat: int = 0
    ) -> Array:
        """Each discrete action's probability, from the space's first action upwards."""
        head = self.network.head
        if not isinstance(head, Categorical):
            raise UsageError("This agent's actions are continuous, so have no probabilities.")
        outputs = self.network.infer_outputs(self._one_row(observation, seat))
        masks = self._one_mask(mask)
        legal = None if masks is None else torch.from_numpy(masks)
        return head.log_probs(torch.from_numpy(outputs).double(), legal)[0].exp().numpy()

    def value(self, observation: Any, memory: Array | None = None, seat: int = 0) -> float:
        """The expected discounted return, in the environment's reward units."""
        return float(self.values(self._one_row(observation, seat))[0])

    def check_fit(self, group: Group) -> None:
        """Raise `UsageError` unless this agent can play in the seats of `group`."""
        own = self.group
        if not spaces.same_form(own.observation_space, group.observation_space):
            misfit = "observes", own.observation_space, group.observation_space
        elif not spaces.same_values(own.action_space, group.action_space):
            misfit = "acts in", own.action_space, group.action_space
        elif own.masked and not group.masked:
            raise UsageError("The agent was trained with masks, and the environment gives none.")
        elif not set(group.seats) <= set(own.seats):
            raise UsageError(f"The agent plays seats {own.seats}, not {group.seats}.")
        else:
            return
        verb, has, needs = misfit
        raise UsageError(
            f"The agent does not fit this environment: it {verb} {spaces.show(has)}, and the "
            f"environment's space is {spaces.show(needs)}. Use the environment that it trained on."
        )

    def choose(self, turn: Turn) -> Choice:
        """Decide a batch of turns."""
        outputs = self.network.infer_outputs(self.features(turn.observations, turn.seats))
        samples, log_probs = self.network.head.sample(
            outputs, turn.masks, turn.streams, turn.greedy
        )
        return Choice(self._actions.decode(samples), turn.memory, samples, log_probs)

    def features(self, observations: Array, seats: Array) -> Array:
        """The network's input [row, feature]."""
        features = self.observations.encode(observations)
        if len(self.group.seats) == 1:
            return features
        return np.concatenate([features, self._seat_features[seats]], axis=1)

    def values(self, features: Array) -> Array:
        """Values [row] in the environment's reward units."""
        values: Array = self.network.infer_values(features) * self.returns.scale + self.returns.mean
        return values

    def state(self) -> State:
        """The whole agent as plain data, sharing nothing that training will change."""
        tensors = self.network.state_dict()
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
        self.network.load_state_dict(weights)
        self.observations.adopt(Moments(**state["observation_moments"]))
        self.returns = Moments(**state["return_moments"])

    @classmethod
    def from_state(cls, state: State) -> Self:
        """The agent that gave `state`."""
        if state["kind"] != _KIND:
            raise UsageError(f"This Randori has no agent of kind {state['kind']!r}. Upgrade it.")
        group = Group(
            tuple(state["seats"]),
            spaces.rebuild(state["observation_space"]),
            spaces.rebuild(state["action_space"]),
            state["masked"],
        )
        agent = cls(
            group, Design(**{**state["design"], "hidden": tuple(state["design"]["hidden"])})
        )
        agent.restore(state)
        return agent

    def _one_row(self, observation: Any, seat: int) -> Array:
        space = self.group.observation_space
        if seat not in self.group.seats:
            raise UsageError(f"The agent plays seats {self.group.seats}, not {brief(seat)}.")
        try:
            rows = np.asarray(observation)[None]
        except ValueError:  # Ragged, such as the (observation, info) pair from reset().
            rows = np.empty((0, 0), object)
        readable = rows.dtype.kind in "biuf" and rows.shape[1:] == space.shape
        if not readable or spaces.find_invalid(space, rows) is not None:
            raise UsageError(
                f"Expected one finite observation from {spaces.show(space)}, "
                f"not {brief(observation)}."
            )
        return self.features(rows, np.array([seat]))

    def _one_mask(self, mask: Any) -> Array | None:
        if mask is None:
            if self.group.masked:
                raise UsageError("The agent was trained with masks: pass `mask=`.")
            return None
        count = spaces.choices(self.group.action_space)
        if count is None:
            raise UsageError("This agent's actions are continuous, so cannot be masked.")
        masks = np.array(mask, bool)[None]
        if masks.shape != (1, count) or not masks.any():
            raise UsageError(f"A mask needs {count} entries, one at least true, not {brief(mask)}.")
        return masks
