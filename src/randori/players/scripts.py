"""Players that need no training."""

import numpy as np

from randori.base.errors import UsageError
from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs.shape import Env, Group, HasExpert
from randori.maths.sampling import NO_MASKS, sample
from randori.maths.streams import uniform
from randori.players.codecs import ActionCodec
from randori.players.player import Choice, Turn


class RandomPlayer:
    """Picks uniformly among legal actions, even when asked to be greedy.

    A dimension without bounds is drawn within 1 of its value nearest to zero.
    """

    memory_size = 0

    def __init__(self, env: Env) -> None:
        self._codecs = {group.seats: ActionCodec(group.actions) for group in env.layout.groups}

    def check_fit(self, group: Group) -> None:
        """It fits anywhere."""

    def choose(self, turn: Turn) -> Choice:
        codec, rows = self._codecs[turn.group.seats], len(turn.seats)
        edges = np.cumsum([0, *turn.group.actions.choices], dtype=np.int64)
        logits, no_gaussians = np.zeros((rows, edges[-1]), np.float32), np.zeros(0, np.float32)
        masks = NO_MASKS if turn.masks is None else turn.masks
        discrete, _ = sample(logits, masks, edges, no_gaussians, turn.streams, False)
        continuous = np.zeros((rows, codec.gaussians), np.float32)
        _fill_between_bounds(continuous, turn.streams)
        return Choice(codec.decode(np.concatenate([discrete, continuous], axis=1)), turn.memory)


class ExpertPlayer:
    """The environment's own script, where it has one."""

    memory_size = 0

    def __init__(self, env: Env) -> None:
        if not isinstance(env, HasExpert):
            raise UsageError("This environment has no script. Compare with `random` instead.")
        self._env = env

    def check_fit(self, group: Group) -> None:
        """It fits every seat of its own environment."""

    def choose(self, turn: Turn) -> Choice:
        return Choice(self._env.expert(turn.copies, turn.seats), turn.memory)


@kernel
def _fill_between_bounds(samples: Array, streams: Array) -> None:
    for row in range(samples.shape[0]):
        for action in range(samples.shape[1]):
            samples[row, action] = 2 * uniform(streams, row) - 1
