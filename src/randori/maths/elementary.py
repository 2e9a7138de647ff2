"""The exponential and the logarithm in float32, without branches or calls.

A loop over one of these is vectorised, which a loop over the C library's is not.
"""

import math

import numpy as np

from randori.base.kernels import fast_kernel, inner
from randori.base.types import Array

_ZERO, _ONE = np.float32(0), np.float32(1)
_LOG_TWO, _PER_LOG_TWO = np.float32(math.log(2)), np.float32(1 / math.log(2))
_COARSE = np.float32(355 / 512)  # log 2 in so few bits that a whole multiple of it is exact.
_FINE = np.float32(math.log(2) - 355 / 512)
_LEAST, _MOST = np.float32(-87), np.float32(88)
_EXP = tuple(np.float32(1 / math.factorial(n)) for n in range(8))
_LOG = tuple(np.float32(2 / n) for n in (1, 3, 5, 7, 9))
_ROOT_HALF = np.float32(math.sqrt(0.5)).view(np.int32)


@inner
@fast_kernel
def exp(x: np.float32) -> np.float32:
    """Exactly 0 below -87, and never infinite. NaN stays NaN."""
    held = _MOST if x > _MOST else _LEAST if x < _LEAST else x
    twos = np.rint(held * _PER_LOG_TWO)
    r = held - twos * _COARSE - twos * _FINE  # So exp(x) = 2^twos * exp(r), and r is small.
    high = _EXP[4] + r * (_EXP[5] + r * (_EXP[6] + r * _EXP[7]))
    series = _EXP[0] + r * (_EXP[1] + r * (_EXP[2] + r * (_EXP[3] + r * high)))
    # Adding 2^23 leaves a whole number in a float's last bits, from where it becomes an exponent.
    bits = np.float32(twos + np.float32(2**23 + 127)).view(np.int32)
    return _ZERO if x < _LEAST else series * np.int32(bits << 23).view(np.float32)


@fast_kernel
def exponentiate(values: Array) -> None:
    """`exp` of flat `values`, in place."""
    for i in range(len(values)):
        values[i] = exp(values[i])


@fast_kernel
def add_logs(sums: Array, values: Array) -> None:
    """Add the logarithms of flat `values`, which are positive or NaN, to `sums`."""
    for i in range(len(values)):
        bits = np.float32(values[i]).view(np.int32)
        twos = np.int32(np.int32(bits - _ROOT_HALF) >> 23)
        near = np.int32(bits - (twos << 23)).view(np.float32)  # Within a factor of √2 of 1.
        s = (near - _ONE) / (near + _ONE)  # log(near) = 2 artanh(s)
        z = s * s
        series = s * (_LOG[0] + z * (_LOG[1] + z * (_LOG[2] + z * (_LOG[3] + z * _LOG[4]))))
        sums[i] += series + np.float32(twos) * _LOG_TWO + _ZERO * values[i]
