"""What measurements share. Each runs in a scratch folder of its own, so paths are relative."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]  # The benchmarks' folder.
ROOT = HERE.parent
FIRST_RELEASE = "069c03f"
FRESH = 1000  # A seed for evaluation, which no recording has. No default was tuned on those above.
RECALL = "popgym:popgym-RepeatPreviousEasy-v0"
GAMES = HERE / "subjects/python_games.py"
FIXTURES = HERE / "subjects/fixtures.py"


@dataclass(frozen=True)
class Finished:
    output: str
    errors: str
    seconds: float  # From the start of the process to its exit.
    peak_megabytes: float

    @property
    def json(self):
        return json.loads(self.output)

    @property
    def cost(self):
        """Of a training: its steps, its own seconds, those of the process, and its memory."""
        own = {"steps": self.json["steps"], "training": self.json["seconds"]}
        return own | {"seconds": self.seconds, "peak": self.peak_megabytes}


def untuned(count):
    """So many seeds on which no default was tuned."""
    return range(FRESH + 1, FRESH + 1 + count)


def execute(*command, **variables):
    command = list(map(str, command))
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
        return Finished(output.read(), errors.read(), seconds, megabytes(usage))


def megabytes(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def resident(process=None):
    """The megabytes that a process holds now, by default this one."""
    import psutil

    return psutil.Process(process).memory_info().rss / 1e6


def first_release():
    """A folder with the `src` of the first release, which is unpacked once."""
    folder = HERE / "results" / FIRST_RELEASE
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "src"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(aside := folder.with_suffix(f".{os.getpid()}"), filter="data")
        with contextlib.suppress(OSError):  # Another job was quicker.
            aside.rename(folder)
        shutil.rmtree(aside, ignore_errors=True)
    return folder


def python_of(peer):
    """The interpreter of a peer's own environment."""
    if not (path := ROOT / f".venv-{peer}/bin/python").exists():
        sys.exit(f"This needs the peer's environment. Run `make .venv-{peer}/installed`.")
    return path


def peer(library, task, seed, threads, *arguments):
    """Run a task of `sb3_peer.py` or `rejax_peer.py`."""
    python = sys.executable if library == "sb3" else python_of("jax")
    script = HERE / "peers" / ("rejax_peer.py" if library == "rejax" else "sb3_peer.py")
    # As with Randori's kernels, only a first run compiles.
    cache = {"JAX_COMPILATION_CACHE_DIR": str(HERE / "results/jax")}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    return execute(python, script, json.dumps([library, task, seed, threads, *arguments]), **cache)


def pin(cores=1):
    """Keep this process, and those that it starts, to so many cores. Only Linux can."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def cli(*arguments, **variables):
    return execute(sys.executable, "-m", "randori", *arguments, **variables)


def flags(settings):
    return [word for item in settings.items() for word in ("--set", "{}={}".format(*item))]


def train(algorithm, env, *arguments, out=None, **variables):
    """Train from the command line. `algorithm` may be "league". With no `out`, no run is kept."""
    command = ["league"] if algorithm == "league" else ["train", algorithm]
    with tempfile.TemporaryDirectory() as run:
        return cli(*command, env, "--out", out or run, "--json", *arguments, **variables)


def timed(algorithm, env, *arguments, out=None):
    """`train`, with a warm kernel cache. A run that had to compile is done again."""
    if "--seconds" in arguments:  # That could be long, so one update does the compiling.
        train(algorithm, env, *arguments, "--updates", 1)
    done = train(algorithm, env, *arguments, out=out)
    if "Compiling" in done.errors and "--seconds" not in arguments:
        if out:
            shutil.rmtree(out)
        done = train(algorithm, env, *arguments, out=out)
    return done


def evaluated(env, player, *arguments):
    (result,) = cli("eval", env, player, "--json", *arguments).json["results"]
    return result


def mean_return(env, player, *arguments):
    return evaluated(env, player, "--seed", FRESH, *arguments)["return_mean"]


def match(env, player, opponent, games, *arguments):
    """The player's wins, draws and losses, and its score with a draw as a half."""
    arguments = "--games", games, "--seed", FRESH, "--json", *arguments
    (pair,) = cli("arena", env, player, opponent, *arguments).json["pairs"]
    return pair | {"score": (pair["wins"] + pair["draws"] / 2) / games}


def results(run):
    return list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))
