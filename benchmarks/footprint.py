"""Peak memory, its growth, the time to show help, and the first run's compile time."""

import statistics
import tempfile

from common import SEEDS, randori, show, spread, train


def compile_seconds(env, *arguments):
    """How much longer a run takes with an empty kernel cache than with a full one."""
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (
            train(env, "--iterations", 3, *arguments, NUMBA_CACHE_DIR=cache) for _ in range(2)
        )
    assert "Compiling" in cold.errors
    assert "Compiling" not in warm.errors
    return cold.seconds - warm.seconds


def peaks(steps):
    return [train("CartPole-v1", "--steps", steps, "--seed", s).peak_megabytes for s in SEEDS]


if __name__ == "__main__":
    train("CartPole-v1", "--iterations", 20)  # Fill the kernel cache.
    short, long = peaks(100_000), peaks(1_000_000)
    growth = statistics.median(long) / statistics.median(short) - 1
    rows = [
        ["Peak memory over 100,000 steps of CartPole-v1, MB", spread(short, ".0f"), 600],
        ["Its growth over 1,000,000 steps", f"{growth:.1%}", "5%"],
        ["`randori --help`, s", spread([randori("--help").seconds for _ in range(9)], ".2f"), 0.4],
    ]
    for env in ("CartPole-v1", "pendulum"):
        times = [compile_seconds(env) for _ in range(3)]
        rows.append([f"Compiling on a first run of {env}, s", spread(times, ".1f"), 20])
    times = [compile_seconds("CartPole-v1", "--set", "memory=lstm") for _ in range(3)]
    rows.append(["Compiling on a first run with `memory=lstm`, s", spread(times, ".1f"), ""])
    show(["", "Measured", "Most allowed"], rows)
