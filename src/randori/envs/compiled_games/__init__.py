"""Turn-based games whose rules are compiled.

A user writes a `game`. Its `definition` says which attributes are state and which are constants,
and `lowering` lets Numba compile its methods as they stand. The `kernels` make moves with them, for
a `position` in a search and for the `vector` environment.
"""
