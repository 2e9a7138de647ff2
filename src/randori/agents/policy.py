"""A policy that plays, wherever its weights are."""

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


class InferenceRequest(NamedTuple):
    """All that a network needs to decide a turn. The arrays are [row, ...]."""

    views: Array
    memory: Array  # The network's own.
    seats: Array
    masks: Array | None
    streams: Array
    greedy: bool
    wants_odds: bool = False

    @classmethod
    def join(cls, questions: Sequence["InferenceRequest"]) -> "InferenceRequest":
        """One that asks all of `questions`, which agree on the last two fields."""
        columns = zip(*(question[:-2] for question in questions), strict=True)
        joined = (None if parts[0] is None else np.concatenate(parts) for parts in columns)
        return cls._make([*joined, *questions[0][-2:]])


class InferenceResult(NamedTuple):
    """The answer to a question. The arrays are [row, ...]."""

    samples: Array
    log_probs: Array
    memory: Array
    odds: Array  # With no columns, unless they were wanted.


class Policy(abc.ABC):
    """For seats with equal spaces: all that lies between an environment and a network."""

    network_memory: int  # The first columns of its memory. The lens has the rest.
    memory_size: int

    def __init__(self, group: SeatGroup, design: NetworkConfig) -> None:
        self.group, self.design = group, design
        self.preprocessor = FramePreprocessor(
            group.observations, design.frames, design.image_size, design.greyscale
        )
        self.observations = ObservationCodec(
            self.preprocessor.form,
            design.normalise_observations,
            unit_images=design.code is not None,
        )
        self.actions = ActionCodec(group.actions)
        self.head = self.actions.head()

    @abc.abstractmethod
    def draw(self, question: InferenceRequest) -> InferenceResult:
        """Run the network, and sample."""

    @abc.abstractmethod
    def restore(self, state: State) -> None:
        """Take the weights and statistics of an agent of the same form."""

    def check_fit(self, group: SeatGroup) -> None:
        require_alike(self.group, group)

    def choose(self, turn: ActInput) -> ActOutput:
        views, (samples, log_probs, memory, _) = self._consult(*_asked(turn))
        return ActOutput(self.actions.decode(samples), memory, views, samples, log_probs)

    def advise(self, turn: ActInput) -> tuple[Array, Array]:
        """Each row's whole distribution, as in `randori.maths.sampling`, and the next memory."""
        _, found = self._consult(*_asked(turn), wants_odds=True)
        return found.odds, found.memory

    def look(self, observations: Array, memory: Array) -> tuple[Array, Array]:
        """The views [row, ...] that the lens gives with the whole `memory`, and the lens's own next
        memory.
        """
        return self.preprocessor.look(observations, memory[:, self.network_memory :])

    def _consult(
        self,
        observations: Array,
        memory: Array,
        seats: Array,
        masks: Array | None,
        streams: Array,
        greedy: bool,
        wants_odds: bool = False,
    ) -> tuple[Array, InferenceResult]:
        """The views, and a draw that has the whole next memory."""
        views, frames = self.look(observations, memory)
        own = memory[:, : self.network_memory] if frames.size else memory
        found = self.draw(InferenceRequest(views, own, seats, masks, streams, greedy, wants_odds))
        if frames.size:
            found = found._replace(memory=np.concatenate([found.memory, frames], axis=1))
        return views, found

    def _remember(self, network_memory: int) -> None:
        self.network_memory = network_memory
        self.memory_size = network_memory + self.preprocessor.memory_size


def _asked(turn: ActInput) -> tuple[Array, Array, Array, Array | None, Array, bool]:
    return turn.observations, turn.memory, turn.seats, turn.masks, turn.streams, turn.greedy
