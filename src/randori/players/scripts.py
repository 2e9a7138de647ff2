"""Players that need no training."""

import numpy as np

from randori.base.kernels import kernel
from randori.base.types import Array
from randori.envs import spaces
from randori.envs.shape import Group
from randori.maths.sampling import sample_categorical
from randori.maths.streams import uniform
from randori.players.codecs import ActionCodec
from randori.players.player import Choice, Turn


class RandomPlayer:
    """Picks uniformly among legal actions, even when asked to be greedy.

    A dimension without bounds is drawn within 1 of its value nearest to zero.
    """

    memory_size = 0

    def check_fit(self, group: Group) -> None:
        """It fits anywhere."""

    def choose(self, turn: Turn) -> Choice:
        space = turn.group.action_space
        numbers = np.zeros((len(turn.seats), spaces.width(space)), np.float32)
        if spaces.choices(space):
            numbers, _ = sample_categorical(numbers, turn.masks, turn.streams, False)
        else:
            _fill_between_bounds(numbers, turn.streams)
        return Choice(ActionCodec(space).decode(numbers), turn.memory)


@kernel
def _fill_between_bounds(samples: Array, streams: Array) -> None:
    for row in range(samples.shape[0]):
        for action in range(samples.shape[1]):
            samples[row, action] = 2 * uniform(streams, row) - 1
