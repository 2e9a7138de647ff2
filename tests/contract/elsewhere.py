"""Work for other processes. Each takes seconds to start, so one serves every case."""

import contextlib
import gc
import json
import logging
import multiprocessing
import os
import re
import signal
import sys
import threading
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

from contract import moments
from contract.cases import CASES

import randori
from randori.cli.main import app
from randori.client import Client

PATIENCE = 300  # Seconds, after which the process has hung.


@contextlib.contextmanager
def process_without_ray(folder):
    """Gives a function that makes a call in a new process, in `folder`. That ends by kill -9."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _settle, [folder]) as pool:
        pid = pool.submit(os.getpid).result(PATIENCE)
        try:
            yield lambda work, *arguments: pool.submit(work, *arguments).result(PATIENCE)
        finally:
            os.kill(pid, signal.SIGKILL)


def _settle(folder):
    os.chdir(folder)
    gc.set_threshold(100_000)  # As the command does.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    assert "ray" not in sys.modules
    sys.modules["ray"] = None
    os.environ.pop("RANDORI_TOKEN", None)


def answers(run, episodes):
    return moments.answers(randori.load(run), episodes)


def returns(run, recipe):
    return randori.evaluate(recipe.env, run, episodes=4, opponent=recipe.opponent).returns


@contextlib.contextmanager
def _told(pattern):
    """Gives a queue of what `pattern` finds in Randori's notices."""
    found, log = SimpleQueue(), logging.getLogger("randori")

    class Listener(logging.Handler):
        def emit(self, record):
            if match := re.search(pattern, record.getMessage()):
                found.put(match[1])

    log.addHandler(listener := Listener())
    try:
        yield found
    finally:
        log.removeHandler(listener)


def _while_serving(arguments, visit):
    """`visit(url)`, while `randori serve` runs on this thread. Ctrl-C then stops it."""

    def call(urls):
        if (url := urls.get()) is None:
            return None
        try:
            return visit(url)
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    with _told(r"Serving at (\S+)\. ") as urls, ThreadPoolExecutor(1) as thread:
        visited = thread.submit(call, urls)
        try:
            status = app(["serve", *map(str, arguments), "--port", "0"], standalone_mode=False)
        finally:
            urls.put(None)
    assert status == 130
    return visited.result()


def served_answers(run, episodes):
    def visit(url):
        found = []
        with Client(url, timeout=PATIENCE) as client:
            for life in episodes:
                episode = client.start(seat=life[0]["seat"], greedy=True)
                found += [{"action": episode.act(m["observation"], mask=m["mask"])} for m in life]
        return found

    return _while_serving([run], visit)


def served_description(run):
    def visit(url):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{url}/openapi.json", timeout=PATIENCE) as reply:
            return json.load(reply)

    return _while_serving([run], visit)


def train_into_a_save(name, out, iteration):
    """Train, and stop for ever just before the checkpoint of `iteration` takes its name."""
    outcome, last = SimpleQueue(), Path(out, "checkpoints", f"{iteration:08}")

    def hold(event, arguments):
        if event == "os.rename" and Path(arguments[1]) == last:
            outcome.put(None)
            threading.Event().wait()

    def train():
        try:
            CASES[name].short.begin(out, {"checkpoint_seconds": 0}).fit(iterations=iteration)
            raise AssertionError(f"Nothing was renamed to {last}.")
        except BaseException as error:
            outcome.put(error)

    sys.addaudithook(hold)
    threading.Thread(target=train, daemon=True).start()
    if error := outcome.get():
        raise error
