"""Names for arrays, their axes and saved state.

Shapes are written with these axis names throughout:

    copy     one of an environment's independent copies
    seat     one place at the table in a copy
    member   a seat's position within its group
    lane     one seat of one copy: [copy, seat] flattened
    row      one entry of a flat batch, such as one decision
    feature  one input of a network
    action   one discrete action, or one dimension of a continuous action
"""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# A tree of dicts and lists whose leaves are JSON values or arrays: what a checkpoint can hold.
State: TypeAlias = dict[str, Any]
