"""Random numbers whose whole state is an array, so that kernels can use it and runs can save it.

An RNG state is one uint64, from which SplitMix64 (Steele, Lea and Flood, 2014) makes a stream of
draws. Any well-mixed uint64 starts a new stream, so a draw from one can seed another.

There is no global seed. `derive` gives each purpose its own seed from the run's.
"""

import enum
import math

import numpy as np

from randori.base.kernels import kernel, lean_kernel, separate
from randori.base.types import Array

MAX_SEED = 2**63 - 1
INCREMENT = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


class Purpose(enum.IntEnum):
    """What a seed is for. Seeds derived for different purposes share no stream."""

    NETWORK = 0
    LEARNER = 1
    ACTOR = 2
    EVALUATION = 3
    ENVIRONMENT = 4
    PLAYERS = 5
    ARENA = 6
    OPENINGS = 7
    LEAGUE = 8
    DATA = 9


def derive(seed: int, purpose: Purpose, *path: int) -> int:
    """A seed that is independent of `seed` itself and of every other purpose and path."""
    sequence = np.random.SeedSequence(seed, spawn_key=(purpose, *path))
    return int(sequence.generate_state(1, np.uint64)[0])


def spawn(seed: int, count: int, first: int = 0) -> Array:
    """The RNG states of `count` independent streams of a derived `seed`, from number `first`."""
    counters = np.uint64(seed) + INCREMENT * np.arange(first, first + count, dtype=np.uint64)
    return branch(counters, np.arange(count))


@lean_kernel
def bits(rng_states: Array, i: int) -> np.uint64:
    """Advance `rng_states[i]` and return 64 random bits."""
    rng_states[i] += INCREMENT
    z: np.uint64 = rng_states[i]
    z = (z ^ (z >> np.uint64(30))) * MULTIPLIERS[0]
    z = (z ^ (z >> np.uint64(27))) * MULTIPLIERS[1]
    return z ^ (z >> np.uint64(31))


@lean_kernel
def uniform(streams: Array, i: int) -> float:
    """A draw from [0, 1), which advances the RNG state `streams[i]`."""
    return float(bits(streams, i) >> np.uint64(11)) * 2.0**-53


@lean_kernel
def normal(streams: Array, i: int) -> float:
    """A draw from the standard normal distribution, by the Box-Muller transform."""
    radius = math.sqrt(-2.0 * math.log(1.0 - uniform(streams, i)))
    return radius * math.cos(2.0 * math.pi * uniform(streams, i))


@lean_kernel
def gamma_variate(rng_states: Array, i: int, shape: float) -> float:
    """A draw from the gamma distribution with a scale of 1 (Marsaglia and Tsang, 2000)."""
    # The method needs a shape of at least 1. A smaller one is raised by 1, and the draw scaled.
    boost = uniform(rng_states, i) ** (1 / shape) if shape < 1 else 1.0
    centre = (shape + 1 if shape < 1 else shape) - 1 / 3
    while True:
        x = normal(rng_states, i)
        cube = (1 + x / math.sqrt(9 * centre)) ** 3
        level = math.log(1.0 - uniform(rng_states, i))
        if cube > 0 and level < x * x / 2 + centre * (1 - cube + math.log(cube)):
            return float(boost * centre * cube)


@kernel
def branch(rng_states: Array, chosen: Array) -> Array:
    """A new, independent RNG state from each of the `rng_states` whose index is in `chosen`."""
    branches = np.empty(len(chosen), np.uint64)
    for row in range(len(chosen)):
        branches[row] = bits(rng_states, chosen[row])
    return branches


def shuffled(count: int, seed: int) -> Array:
    """The numbers below `count` in a random order."""
    order = np.empty(count, np.int64)
    write_shuffled(order, seed)
    return order


@separate
@kernel
def write_shuffled(order: Array, seed: int) -> None:
    """Fill `order` with its own indices in a random order (Fisher and Yates)."""
    rng_state = np.empty(1, np.uint64)
    rng_state[0] = seed
    for i in range(len(order)):
        j = int(uniform(rng_state, len(rng_state) - 1) * (i + 1))
        order[i] = order[j]
        order[j] = i
