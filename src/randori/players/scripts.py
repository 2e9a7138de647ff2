"""Players that need no training."""

import numpy as np

from randori.agents.codecs import ActionCodec
from randori.agents.player import ActInput, ActOutput, PolicyValue
from randori.base.errors import UsageError
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.env import Env, HasExpert, SeatGroup
from randori.maths.rng import uniform
from randori.maths.sampling import NO_MASKS, draw_from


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
        codec, rows = self._codecs[turn.group.seats], len(turn.seats)
        edges = turn.group.actions.edges
        masks = NO_MASKS if turn.masks is None else turn.masks
        samples = np.zeros((rows, len(edges) - 1 + codec.gaussians), np.float32)
        _fill(samples, masks, edges, turn.streams)
        return ActOutput(codec.decode(samples), turn.memory)

    def analyse(self, turn: ActInput) -> PolicyValue:
        shape = len(turn.seats), *turn.group.actions.choices
        legal = np.ones(shape) if turn.masks is None else turn.masks
        odds = legal / legal.sum(axis=1, keepdims=True)
        return PolicyValue(
            odds, draw_from(odds, turn.streams), np.full(len(odds), np.nan), heeds_greedy=False
        )


class ExpertPlayer:
    """The environment's own script, where it has one."""

    memory_size = 0

    def __init__(self, env: Env) -> None:
        if not isinstance(env, HasExpert):
            raise UsageError("This environment has no script. Compare with `random` instead.")
        self._env = env

    def check_fit(self, group: SeatGroup) -> None:
        """It fits every seat of its own environment."""

    def choose(self, turn: ActInput) -> ActOutput:
        return ActOutput(self._env.expert(turn.copies, turn.seats), turn.memory)


@kernel
def _fill(samples: Array, masks: Array, edges: Array, streams: Array) -> None:
    """Uniform `samples`, laid out as in `randori.maths.sampling`."""
    legal = np.zeros(edges[-1] + 1, np.int64)
    for row in range(len(samples)):
        for part in range(len(edges) - 1):
            count = 0
            for action in range(edges[part], edges[part + 1]):
                legal[count] = action - edges[part]
                count += len(masks) == 0 or masks[row, action]
            samples[row, part] = legal[int(uniform(streams, row) * count)]
        for part in range(len(edges) - 1, samples.shape[1]):
            samples[row, part] = 2 * uniform(streams, row) - 1
