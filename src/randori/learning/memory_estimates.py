"""Estimates of the memory that training takes, worked out before anything is built.

The counts of copies are peaks that were measured on a CPU, rounded up.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from randori.agents.codecs import ObservationCodec
from randori.base.memory import FLOAT_BYTES, Need
from randori.envs.space_spec import SpaceSpec

# The learner's and the actor's weights, the gradient, Adam's moments, and unwritten checkpoints.
TRAINED_COPIES = 16
_ACTIVATION_COPIES = 4  # Before and after the activation function, and their gradients.
_OUTPUT_COPIES = 8  # Logits are also masked, normalised and exponentiated.
_PIXEL_COPIES = 5  # Stands for the maps of the convolutions.
_IMAGE_FEATURES, _IMAGE_WEIGHTS = 512, 3_500_000  # At most, of one image's convolutions.
_GATES = 4  # Of an LSTM. A GRU has fewer.


class NetworkSize(NamedTuple):
    """The size of a network, in weights and in the memory of its passes."""

    weights: int
    gradient_bytes: int  # For each row of a minibatch.
    inference_bytes: int  # For each row that is run without gradients.

    def plus(self, other: "NetworkSize") -> "NetworkSize":
        """The size of both networks."""
        return NetworkSize(*(a + b for a, b in zip(self, other, strict=True)))


def mlp_size(inputs: int, hidden: Sequence[int], outputs: int, memory: int = 0) -> NetworkSize:
    """The size of an MLP, which also reads a recurrent core with `memory` units."""
    widths = [inputs + memory, *hidden, outputs]
    weights = sum((fan_in + 1) * fan_out for fan_in, fan_out in itertools.pairwise(widths))
    weights += _GATES * memory * (inputs + memory)
    activations = _ACTIVATION_COPIES * (sum(hidden) + _GATES * memory) + _OUTPUT_COPIES * outputs
    return NetworkSize(weights, FLOAT_BYTES * (inputs + activations), FLOAT_BYTES * 4 * max(widths))


def encoder_size(spec: SpaceSpec) -> tuple[NetworkSize, int]:
    """The size of the convolutions for any images in `spec`, and the features that follow."""
    codec = ObservationCodec(spec, normalise=False)
    pixels = sum(each.channels * each.height * each.width for each in codec.image_specs)
    maps = FLOAT_BYTES * _PIXEL_COPIES * pixels
    images = len(codec.image_specs)
    # At most 256 images are run at once without gradients, which is a sixteenth of other rows.
    size = NetworkSize(images * _IMAGE_WEIGHTS, maps, maps // 16)
    return size, codec.features + images * _IMAGE_FEATURES


def weights_need(what: str, weights: int, settings: str, copies: int = TRAINED_COPIES) -> Need:
    """The memory to train so many `weights`, whose number follows from the `settings`."""
    advice = f"Lower {settings}, or make the spaces smaller."
    return Need(f"Training {what} of {weights:,} weights", FLOAT_BYTES * copies * weights, advice)


def minibatch_need(rows: int, row_bytes: float, settings: str = "`minibatch`") -> Need:
    """The memory for one gradient step."""
    return Need(f"A gradient step on {rows:,} samples", rows * row_bytes, f"Lower {settings}.")


def replay_need(megabytes: float) -> Need:
    """The memory for a replay buffer once it is full."""
    return Need("The replay buffer", megabytes * 2**20, "Lower `replay_megabytes`.")
