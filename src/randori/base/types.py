"""Names for arrays, their axes and saved state.

Shapes are written with these axis names throughout:

    copy     one of an environment's independent copies
    seat     one agent's or player's position in a copy
    member   a seat's position within its group
    lane     one seat of one copy: [copy, seat] flattened
    row      one entry of a flat batch, such as one decision
    feature  one input of a network
    action   one discrete action, or one dimension of a continuous action
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# A tree of dicts and lists whose leaves are JSON values, arrays or shards: what a checkpoint holds.
State: TypeAlias = dict[str, Any]


@dataclass(eq=False)
class Shard:
    """Arrays that stay the same from one checkpoint to the next, and so are written only once.

    Their owner puts this very object in each state, until they change. `arrays` is called only when
    they are needed. For a shard that was read from a damaged file, it gives none.
    """

    arrays: Callable[[], dict[str, Array]]
    file: Path | None = None  # Where it was last stored.

    def sealed(self) -> "Shard":
        """A shard that holds the arrays itself, so it outlasts their owner and can be pickled."""
        return Shard(functools.partial(dict, self.arrays()), self.file)
