"""Peak memory, its growth, the time to show help and to compile, and the fast path's pieces."""

import sys
from pathlib import Path

from harness.common import HERE, cli, execute, timed, train
from harness.tables import Figures, median, spread, table


def compile_seconds(_, env, *arguments):
    """How much longer a run takes with an empty kernel cache than with a full one."""
    cache = str(Path("cache").resolve())
    cold, warm = (
        train("ppo", env, "--iterations", 3, *arguments, NUMBA_CACHE_DIR=cache) for _ in range(2)
    )
    assert "Compiling" in cold.errors
    assert "Compiling" not in warm.errors
    return cold.seconds - warm.seconds


def peak(seed, steps):
    return timed("ppo", "CartPole-v1", "--steps", steps, "--seed", seed).peak_megabytes


def help_seconds(_):
    return [cli("--help").seconds for _ in range(9)]


@table("footprint", 8)
def footprint(measurements):
    short, long = measurements.turns(
        {steps: (peak, steps) for steps in (100_000, 1_000_000)}
    ).values()
    rows = [
        ["Peak memory over 100,000 steps of CartPole-v1, MB", spread(short, ".0f")],
        ["Its growth over 1,000,000 steps", f"{median(long) / median(short) - 1:.1%}"],
        ["`randori --help`, s", spread(measurements.measure((help_seconds,)), ".2f")],
    ]
    for name, *arguments in [
        ("of CartPole-v1", "CartPole-v1"),
        ("of pendulum", "pendulum"),
        ("with `memory=lstm`", "CartPole-v1", "--set", "memory=lstm"),
    ]:
        times = measurements.repeat((compile_seconds, *arguments))
        rows.append([f"Compiling on a first run {name}, s", spread(times, ".1f")])
    return Figures(["", "Measured"], rows)


def pieces(_):
    return execute(sys.executable, HERE / "subjects/networks.py").json


@table("fast-path", 1)
def fast_path(measurements):
    return Figures(["", "Randori", "PyTorch", "OpenBLAS"], measurements.measure((pieces,)))
