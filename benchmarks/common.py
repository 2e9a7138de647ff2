"""What the benchmark scripts share. Run them one at a time, on an otherwise idle machine."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

SEEDS = range(3)


@dataclass(frozen=True)
class Finished:
    output: str
    errors: str
    seconds: float  # From the start of the process to its exit.
    peak_megabytes: float

    @property
    def json(self):
        return json.loads(self.output)


def python(*arguments, **variables):
    """Run Python in a new process."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=output, stderr=errors, env=os.environ | variables
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        return Finished(output.read(), errors.read(), seconds, peak)


def randori(*arguments, **variables):
    return python("-m", "randori", *arguments, **variables)


def flags(settings):
    return [word for item in settings.items() for word in ("--set", "{}={}".format(*item))]


def train(env, *arguments, **variables):
    """Train PPO from the command line, in a run that is then thrown away."""
    with tempfile.TemporaryDirectory() as run:
        return randori("train", "ppo", env, "--out", run, "--json", *arguments, **variables)


def sb3(*arguments):
    return python(Path(__file__).with_name("sb3_peer.py"), *arguments)


def spread(values, form):
    """The median, with the range in brackets."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def show(header, rows):
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
