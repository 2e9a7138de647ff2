"""A policy as a player: preprocessing, inference and decoding, wherever its weights are."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from randori.agents.agent import require_alike
from randori.agents.codecs import ActionCodec, ObservationCodec
from randori.agents.network_config import NetworkConfig
from randori.agents.player import ActInput, ActOutput
from randori.agents.preprocessing import FramePreprocessor
from randori.base.types import Array, State
from randori.envs.env import SeatGroup
from randori.nets.distributions import Distribution


class InferenceRequest(NamedTuple):
    """All that a network needs in order to choose actions. The arrays are [row, ...]."""

    preprocessed_obs: Array  # The preprocessed observations.
    memory: Array  # The network's hidden state.
    seats: Array
    masks: Array | None
    streams: Array  # Random states.
    greedy: bool
    wants_params: bool = False  # Whether to give the distributions' parameters too.

    @classmethod
    def join(cls, requests: Sequence["InferenceRequest"]) -> "InferenceRequest":
        """One batch of all the `requests`, which agree on the last two fields."""
        columns = zip(*(request[:-2] for request in requests), strict=True)
        joined = (None if parts[0] is None else np.concatenate(parts) for parts in columns)
        return cls._make([*joined, *requests[0][-2:]])


class InferenceResult(NamedTuple):
    """The answer to an `InferenceRequest`. The arrays are [row, ...]."""

    samples: Array
    log_probs: Array
    memory: Array  # The next hidden state.
    dist_params: Array  # The distributions' parameters, with no columns unless they were wanted.


class Policy(abc.ABC):
    """All that lies between an environment and a network, for seats with equal spaces.

    A subclass supplies the inference, which may run in this process or in a server. Its memory is
    the network's hidden state, and then the preprocessor's earlier frames.
    """

    network_memory: int  # The size of the hidden state.
    memory_size: int

    def __init__(self, group: SeatGroup, config: NetworkConfig) -> None:
        self.group = group
        self.design = config
        self.preprocessor = FramePreprocessor(
            group.observations, config.frames, config.image_size, config.greyscale
        )
        self.observations = ObservationCodec(
            self.preprocessor.form,
            config.normalise_observations,
            unit_images=config.code is not None,
        )
        self.actions = ActionCodec(group.actions)
        self.head: Distribution = self.actions.head()  # A subclass may put another in its place.

    @abc.abstractmethod
    def draw(self, request: InferenceRequest, /) -> InferenceResult:
        """Run the network, and sample from its distribution."""

    @abc.abstractmethod
    def restore(self, state: State) -> None:
        """Take the weights and statistics of a saved agent with the same architecture."""

    def check_fit(self, group: SeatGroup) -> None:
        """Raise `UsageError` unless this policy can play in the seats of `group`."""
        require_alike(self.group, group)

    def choose(self, turn: ActInput) -> ActOutput:
        """An action for every row of `turn`, with all that a learner needs to have recorded."""
        obs, (samples, log_probs, memory, _) = self._infer(*_arguments(turn))
        return ActOutput(self.actions.decode(samples), memory, obs, samples, log_probs)

    def teacher_outputs(self, turn: ActInput) -> tuple[Array, Array]:
        """The parameters of each row's distribution, and the next memory, as a teacher gives."""
        _, result = self._infer(*_arguments(turn), wants_params=True)
        return result.dist_params, result.memory

    def preprocess(self, observations: Array, memory: Array) -> tuple[Array, Array]:
        """The preprocessed observations [row, ...], and the preprocessor's part of the next memory.

        `memory` is the policy's whole memory.
        """
        return self.preprocessor.preprocess(observations, memory[:, self.network_memory :])

    def _infer(
        self,
        observations: Array,
        memory: Array,
        seats: Array,
        masks: Array | None,
        rng_states: Array,
        greedy: bool,
        wants_params: bool = False,
    ) -> tuple[Array, InferenceResult]:
        """The preprocessed observations, and a result that holds the whole next memory."""
        obs, frames = self.preprocess(observations, memory)
        hidden_state = memory[:, : self.network_memory] if frames.size else memory
        request = InferenceRequest(
            obs, hidden_state, seats, masks, rng_states, greedy, wants_params
        )
        result = self.draw(request)
        if frames.size:
            result = result._replace(memory=np.concatenate([result.memory, frames], axis=1))
        return obs, result

    def _set_memory_size(self, network_memory: int) -> None:
        """Set the sizes of the memory. A subclass calls this once it knows its hidden state's."""
        self.network_memory = network_memory
        self.memory_size = network_memory + self.preprocessor.memory_size


def _arguments(turn: ActInput) -> tuple[Array, Array, Array, Array | None, Array, bool]:
    return turn.observations, turn.memory, turn.seats, turn.masks, turn.streams, turn.greedy
