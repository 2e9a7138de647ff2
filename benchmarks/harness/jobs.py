"""Takes measurements, each in a process of its own, and saves each one as it finishes.

A job is a tuple: a function at the top of its module, and arguments that JSON can hold. The
function is called with a seed and those arguments, in an empty folder, and returns plain data.
"""

import contextlib
import functools
import hashlib
import importlib
import inspect
import json
import os
import platform
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness.common import HERE, ROOT

SEEDS = range(3)
LONGEST_BREAK = 3600  # Seconds, after which timings no longer belong to one sitting.
CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
LANES = CORES[:2] or [None, None]  # For jobs that are not timed, and so go side by side.
PRIVATE = {
    "JAX_PLATFORMS": "cpu",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


class FailureError(Exception):
    """A measurement did not finish."""


class Measurements:
    """The measurements of one table, in `folder`. `options` are those of the command."""

    def __init__(self, folder, options):
        self.folder, self.options = folder, options
        self.seeds = set()  # How many there were, in each call of `turns`.

    @property
    def outcome(self):
        """What `finish` was given, and the circumstances, if it has been called."""
        return read(self.folder / "outcome.json")

    def finish(self, **outcome):
        write(self.folder / "outcome.json", json.dumps(outcome | circumstances()))

    def clear(self):
        shutil.rmtree(self.folder, ignore_errors=True)

    def open(self, one_sitting):
        """Drop saved measurements that new ones could not be set beside. Says if it did."""
        saved, now = [read(path) for path in self.folder.glob("job-*.json")], circumstances()
        same = ["machine", "source", *["boot"] * one_sitting]
        stale = any(each[key] != now[key] for each in saved for key in same)
        if saved and one_sitting:
            stale |= now["time"] - max(each["time"] for each in saved) > LONGEST_BREAK
        if stale:
            self.clear()
        self.folder.mkdir(parents=True, exist_ok=True)
        return stale

    def measure(self, job, seed=0, beside=False):
        """The job's result. `beside` others, it has one core and one thread."""
        function, *arguments = job
        order = json.dumps([function.__module__, function.__name__, seed, *arguments])
        path = self.folder / f"job-{hashlib.sha256(order.encode()).hexdigest()[:16]}.json"
        if not path.exists():
            began = time.perf_counter()
            with _lane() if beside else contextlib.nullcontext({}) as variables:
                found = _run(function, order, variables | {"BENCHMARK_FOLDER": str(self.folder)})
            write(path, json.dumps({"order": order, "found": found} | circumstances()))
            spent = time.perf_counter() - began
            print(f"  {spent:.0f} s: {order[:120]} {json.dumps(found)[:200]}", file=sys.stderr)
        return read(path)["found"]

    def turns(self, jobs, seeds=SEEDS, goes_on=None):
        """Each job's results by seed. They take turns, so that a slow spell touches all alike.

        `goes_on(name, found)` says whether a job gets another seed.
        """
        self.seeds.add(len(seeds))
        found = {name: [] for name in jobs}
        for number, seed in enumerate(seeds):
            for name in [n for n in jobs if not (number and goes_on) or goes_on(n, found)]:
                found[name].append(self.measure(jobs[name], seed))
        return found

    def together(self, jobs, seeds=SEEDS):
        """As `turns`, but two at a time, for jobs that are not timed."""
        self.seeds.add(len(seeds))
        with side_by_side() as pool:
            begun = {
                name: [pool.submit(self.measure, job, seed, beside=True) for seed in seeds]
                for name, job in jobs.items()
            }
            return {name: [each.result() for each in futures] for name, futures in begun.items()}

    def repeat(self, job, seeds=SEEDS):
        return self.turns({"": job}, seeds)[""]


@contextlib.contextmanager
def side_by_side():
    """A pool with a thread for each lane. Ctrl-C ends its jobs, and does not wait for them."""
    pool = ThreadPoolExecutor(len(LANES))
    try:
        yield pool
    except KeyboardInterrupt:
        pool.shutdown(wait=False, cancel_futures=True)
        for process in list(_running):
            process.stdin.close()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def kept(name, make):
    """In a job, a file that its table's jobs share. `make(path)` writes it the first time."""
    path = Path(os.environ["BENCHMARK_FOLDER"], name)
    if not path.exists():
        make(aside := path.with_name(f"{os.getpid()}-{name}"))
        aside.replace(path)
    return path


def read(path):
    return json.loads(path.read_text("utf-8")) if path.exists() else None


def write(path, text):
    """A kill leaves either the old file or the new one."""
    aside = path.with_name(f".{path.name}.{os.getpid()}")
    with aside.open("w", encoding="utf-8", newline="\n") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    aside.replace(path)


def circumstances():
    boot = platform.node() + _system("sys/kernel/random/boot_id")
    return {"machine": _machine(), "boot": boot, "source": _source(), "time": time.time()}


def _system(name):
    return path.read_text() if (path := Path("/proc", name)).exists() else ""


def _machine():
    about, cores = _system("cpuinfo"), len(CORES) or os.cpu_count()
    model = re.search(r"model name\s*: (.*)", about)
    name = re.sub(r"\((R|TM)\)| CPU| Processor", "", model[1]) if model else platform.machine()
    vectors = ", AVX-512" if "avx512f" in about else ", AVX2" if "avx2" in about else ""
    return f"{cores} core{'s' * (cores > 1)}, {name}{vectors}"


@functools.cache
def _source():
    files = sorted(p for p in (ROOT / "src").rglob("*") if p.suffix in (".py", ".toml"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


_running, _free = set(), queue.SimpleQueue()
for _core in LANES:
    _free.put(_core)


@contextlib.contextmanager
def _lane():
    core = _free.get()
    try:
        yield {"OMP_NUM_THREADS": "1"} | ({} if core is None else {"BENCHMARK_CORE": str(core)})
    finally:
        _free.put(core)


def _run(function, order, variables):
    variables = os.environ | PRIVATE | variables
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every timed process would compile anew.
    paths = filter(None, [str(HERE), variables.get("PYTHONPATH")])
    variables["PYTHONPATH"] = os.pathsep.join(paths)  # The peers' scripts inherit it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        answer = Path(scratch, ".found.json")
        home = Path(inspect.getfile(function)).resolve().parents[function.__module__.count(".")]
        command = sys.executable, "-m", __name__, home, order, answer
        options = {"cwd": scratch, "env": variables, "start_new_session": True}
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sys.stderr, **options)
        _running.add(process)
        try:
            process.wait()
        finally:
            process.stdin.close()
            _running.discard(process)
        if process.returncode:
            raise FailureError(f"{order} ended with status {process.returncode}.")
        return read(answer)


def _end_with_the_command(pipe):
    """A job that outlived a killed command would slow the measurements of the next."""
    os.read(pipe, 1)
    os.killpg(0, signal.SIGTERM)


def _work(home, order, answer):
    threading.Thread(target=_end_with_the_command, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if "BENCHMARK_CORE" in os.environ:
        os.sched_setaffinity(0, [int(os.environ["BENCHMARK_CORE"])])
    sys.path.insert(0, home)
    module, name, *arguments = json.loads(order)
    found = getattr(importlib.import_module(module), name)(*arguments)
    Path(answer).write_text(json.dumps(found, default=lambda array: array.tolist()), "utf-8")


if __name__ == "__main__":
    _work(*sys.argv[1:])
