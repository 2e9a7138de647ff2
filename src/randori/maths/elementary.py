"""The exponential and the logarithm in float32, without branches or calls.

A loop over one of these is vectorised, which a loop over the C library's is not.
"""

import math

import numpy as np

from randori.base.kernels import fast_kernel, inner, separate
from randori.base.types import Array

_ZERO, _ONE = np.float32(0), np.float32(1)
_LOG_TWO, _PER_LOG_TWO = np.float32(math.log(2)), np.float32(1 / math.log(2))
_COARSE = np.float32(355 / 512)  # log 2 in so few bits that a whole multiple of it is exact.
_FINE = np.float32(math.log(2) - 355 / 512)
_MIN_INPUT, _MAX_INPUT = np.float32(-87), np.float32(88)
_EXP = tuple(np.float32(1 / math.factorial(n)) for n in range(8))
_LOG = tuple(np.float32(2 / n) for n in (1, 3, 5, 7, 9))
_ROOT_HALF = np.float32(math.sqrt(0.5)).view(np.int32)


@inner
@fast_kernel
def exp(x: np.float32) -> np.float32:
    """The exponential of `x`. It is exactly 0 below -87, and never infinite. NaN stays NaN."""
    clipped = _MAX_INPUT if x > _MAX_INPUT else _MIN_INPUT if x < _MIN_INPUT else x
    exponent = np.rint(clipped * _PER_LOG_TWO)
    r = clipped - exponent * _COARSE - exponent * _FINE
    # Now exp(x) = 2^exponent * exp(r), and r is small enough for a short Taylor series.
    high = _EXP[4] + r * (_EXP[5] + r * (_EXP[6] + r * _EXP[7]))
    series = _EXP[0] + r * (_EXP[1] + r * (_EXP[2] + r * (_EXP[3] + r * high)))
    # Adding 2^23 leaves a whole number in a float's last bits, from where it becomes an exponent.
    bits = np.float32(exponent + np.float32(2**23 + 127)).view(np.int32)
    return _ZERO if x < _MIN_INPUT else series * np.int32(bits << 23).view(np.float32)


@separate
@fast_kernel
def exponentiate(values: Array) -> None:
    """Replace each of flat `values` by its exponential."""
    for i in range(len(values)):
        values[i] = exp(values[i])


@separate
@fast_kernel
def add_logs(sums: Array, values: Array) -> None:
    """Add the logarithms of flat `values`, which are positive or NaN, to `sums`."""
    for i in range(len(values)):
        # Split the value into 2^exponent * mantissa, with a mantissa within a factor of √2 of 1.
        bits = np.float32(values[i]).view(np.int32)
        exponent = np.int32(np.int32(bits - _ROOT_HALF) >> 23)
        mantissa = np.int32(bits - (exponent << 23)).view(np.float32)
        s = (mantissa - _ONE) / (mantissa + _ONE)  # log(mantissa) = 2 artanh(s)
        z = s * s
        series = s * (_LOG[0] + z * (_LOG[1] + z * (_LOG[2] + z * (_LOG[3] + z * _LOG[4]))))
        # The last term lets a NaN through.
        sums[i] += series + np.float32(exponent) * _LOG_TWO + _ZERO * values[i]
