"""Scripted players: the random one, and an environment's own expert."""

import numpy as np

from randori.agents.codecs import ActionCodec
from randori.agents.player import ActInput, ActOutput, PolicyValue
from randori.base.errors import UsageError
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.env import Env, HasExpert, SeatGroup
from randori.maths.rng import uniform
from randori.maths.sampling import NO_MASKS, sample_categorical


class RandomPlayer:
    """Picks uniformly among legal actions, even when asked to be greedy.

    A dimension without bounds is drawn within 1 of its value nearest to zero.
    """

    memory_size = 0

    def __init__(self, env: Env) -> None:
        self._codecs = {group.seats: ActionCodec(group.actions) for group in env.layout.groups}

    def check_fit(self, group: SeatGroup) -> None:
        """It fits anywhere."""

    def choose(self, turn: ActInput) -> ActOutput:
        codec = self._codecs[turn.group.seats]
        edges = turn.group.actions.edges
        masks = NO_MASKS if turn.masks is None else turn.masks
        samples = np.zeros((len(turn.seats), len(edges) - 1 + codec.gaussians), np.float32)
        _sample_uniformly(samples, masks, edges, turn.streams)
        return ActOutput(codec.decode(samples), turn.memory)

    def analyse(self, turn: ActInput) -> PolicyValue:
        shape = len(turn.seats), *turn.group.actions.choices
        legal = np.ones(shape) if turn.masks is None else turn.masks
        probs = legal / legal.sum(axis=1, keepdims=True)
        return PolicyValue(
            probs,
            sample_categorical(probs, turn.streams),
            np.full(len(probs), np.nan),
            heeds_greedy=False,
        )


class ExpertPlayer:
    """The environment's own script, where it has one."""

    memory_size = 0

    def __init__(self, env: Env) -> None:
        if not isinstance(env, HasExpert):
            raise UsageError(
                "This environment has no scripted policy. Compare with `random` instead."
            )
        self._env = env

    def check_fit(self, group: SeatGroup) -> None:
        """It fits every seat of its own environment."""

    def choose(self, turn: ActInput) -> ActOutput:
        return ActOutput(self._env.expert(turn.copies, turn.seats), turn.memory)


@kernel
def _sample_uniformly(samples: Array, masks: Array, edges: Array, rng_states: Array) -> None:
    """Fill `samples`, which are laid out as in `randori.maths.sampling`."""
    legal = np.zeros(edges[-1] + 1, np.int64)
    for row in range(len(samples)):
        for part in range(len(edges) - 1):
            # List this categorical part's legal values, and pick one.
            count = 0
            for action in range(edges[part], edges[part + 1]):
                legal[count] = action - edges[part]
                count += len(masks) == 0 or masks[row, action]
            samples[row, part] = legal[int(uniform(rng_states, row) * count)]
        for part in range(len(edges) - 1, samples.shape[1]):  # The continuous parts.
            samples[row, part] = 2 * uniform(rng_states, row) - 1
