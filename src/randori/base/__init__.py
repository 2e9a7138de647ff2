"""What every other package needs: errors, types, settings, user code and kernel decorators."""

import os

# PyTorch's threads watch for their next task before they sleep, by default for 10 ms or more. On
# busy cores that starves the very thread that they wait for. These leave time enough to get from
# one operation to the next, and change no result. OpenMP reads them when PyTorch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")  # GNU's, in turns of a loop.
    os.environ.setdefault("KMP_BLOCKTIME", "1")  # Intel's and LLVM's, in milliseconds.
