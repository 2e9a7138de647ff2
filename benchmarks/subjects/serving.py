"""Serving: learning over HTTP, calls a second, memory, and exported files."""

import asyncio
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness.common import FIXTURES, cli, flags, mean_return, resident, train
from harness.jobs import FailureError
from harness.tables import Figures, spreads, table

from randori.client import Client, ServerError

POLE = "CartPole-v1"
SPACES = 'observation = { type = "box", shape = [4] }\naction = { type = "discrete", n = 2 }'
SEEN, SECONDS = [0.0123456789, -0.123456789, 0.0234567891, 0.234567891], 10


@contextlib.contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "randori", "serve", *map(str, arguments), "--port", "0"]
    with (log := Path("log")).open("w") as errors:
        process = subprocess.Popen(command, stderr=errors, env=os.environ | {"RANDORI_TOKEN": ""})
    try:
        while not (found := re.search(r"Serving at (\S+)\. ", log.read_text())):
            if process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.02)
        yield found[1], process
    finally:
        process.terminate()
        process.wait()


def learned(seed, algorithm, spaces):
    """One client, with one call for each step. The time runs from the start of the server."""
    Path("spaces.toml").write_text(SPACES)
    train(algorithm, POLE, "--updates", 1)  # Fill the kernel cache.
    options = "--learn", algorithm, "--spaces", spaces, "--out", "run", "--seed", seed
    began = time.perf_counter()
    with serving(*options) as (url, _), Client(url) as client:
        steps = play_until(client, seed, goal=475, deadline=began + 180)
        seconds = time.perf_counter() - began
    return {"seconds": seconds, "steps": steps, "fresh": mean_return(POLE, "run")}


@table("serving-learning", 7)
def learning(measurements):
    jobs = {
        "`ppo`, `--spaces CartPole-v1`": (learned, "ppo", POLE),
        "`ppo`, a file of spaces": (learned, "ppo", "spaces.toml"),
        "`impala`, likewise": (learned, "impala", "spaces.toml"),
    }
    rows = [
        [name, *spreads(runs, seconds=",.0f", steps=",.0f", fresh=",.0f")]
        for name, runs in measurements.turns(jobs).items()
    ]
    return Figures(["", "Seconds", "Steps", "Return"], rows)


def play_until(client, seed, goal, deadline):
    """Up to a mean of `goal` over 20 episodes. Returns the steps."""
    import gymnasium

    env, returns = gymnasium.make(POLE), []
    env.reset(seed=seed)
    while time.perf_counter() < deadline and sum(returns[-20:]) < 20 * goal:
        episode, (seen, _), reward, over, cut = client.start(), env.reset(), None, False, False
        returns.append(0)
        while not (over or cut):
            seen, reward, over, cut, _ = env.step(episode.act(seen, reward))
            returns[-1] += reward
        episode.end(seen, reward, truncated=not over)
    return sum(returns)


async def caller(port, name, until, waits):
    """A connection that sends its next call as soon as it has a reply."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    step = 0
    while (sent := time.perf_counter()) < until:
        body = json.dumps({"observation": SEEN, "reward": 1.0, "step": (step := step + 1)})
        writer.write(
            f"POST /v1/episodes/{name}/act HTTP/1.1\r\nHost: 127.0.0.1\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        reply = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        assert json.loads(reply)["action"] in (0, 1)
        waits.append(time.perf_counter() - sent)
    writer.close()


async def singly(url, names):
    waits, until, port = [], time.perf_counter() + SECONDS, int(url.rpartition(":")[2])
    await asyncio.gather(*(caller(port, name, until, waits) for name in names))
    slow = statistics.quantiles(waits, n=100, method="inclusive")[-1]
    return {"calls": len(waits) / SECONDS, "slow": 1000 * slow}


def in_batches(client, size=256):
    episodes, began, count = client.batch([(None, "start", {})] * size), time.perf_counter(), 0
    while time.perf_counter() < began + SECONDS:
        body = {"observation": SEEN, "reward": 1.0}
        assert set(client.batch((each, "act", body) for each in episodes)) <= {0, 1}
        count += size
    return count / (time.perf_counter() - began)


def called(seed, memory, learns):
    train("ppo", POLE, "--iterations", 2, "--seed", seed, "--set", f"memory={memory}", out="run")
    options = ["--learn", "ppo", "--spaces", POLE, "--out", "run"] if learns else ["run"]
    with serving(*options) as (url, _), Client(url) as client:
        names = [client.start().name for _ in range(32)]
        return asyncio.run(singly(url, names)) | {"batched": in_batches(client)}


@table("serving-calls", 5)
def calls(measurements):
    jobs = {
        "An agent": (called, "none", False),
        "With an LSTM": (called, "lstm", False),
        "While `ppo` learns": (called, "none", True),
    }
    rows = [
        [name, *spreads(runs, calls=",.0f", slow=",.0f", batched=",.0f")]
        for name, runs in measurements.turns(jobs).items()
    ]
    return Figures(["", "Single calls/s", "99% within, ms", "Actions/s in batches of 256"], rows)


def sizes_while_learning(_, idle_seconds, hundreds=1000):
    """Episodes of three actions, of which every tenth is left without an end."""
    options = "--learn", "ppo", "--spaces", POLE, "--out", "run"
    sizes, statuses = [], set()
    with (
        serving(*options, "--limit", f"idle_seconds={idle_seconds}") as (url, process),
        Client(url) as client,
    ):
        for _ in range(hundreds):
            episodes = client.batch([(None, "start", {})] * 100)
            for kind, chosen in [("act", episodes)] * 3 + [("end", episodes[10:])]:
                replies = client.batch((e, kind, {"observation": SEEN}) for e in chosen)
                statuses |= {r.status for r in replies if isinstance(r, ServerError)}
            sizes.append(resident(process.pid))
    quarters = [statistics.median(sizes[: hundreds // part][-10:]) for part in (4, 2, 1)]
    return quarters, sorted(statuses)


@table("serving-memory", 2)
def memory(measurements):
    rows = []
    default = "The default, which is too long for any to expire"
    for name, limit in ("`idle_seconds=1`", 1), (default, 300):
        sizes, statuses = measurements.measure((sizes_while_learning, limit))
        if statuses:
            raise FailureError(f"Calls were refused, with the statuses {statuses}.")
        rows.append([name, *(f"{each:.0f}" for each in sizes)])
    return Figures(["MB after so many episodes", "25,000", "50,000", "100,000"], rows)


KINDS = {
    "MLP": (POLE, {}),
    "LSTM": (POLE, {"memory": "lstm"}),
    "Continuous": ("Pendulum-v1", {}),
    "Masks": ("Taxi-v4", {}),
    "Dict": (f"{FIXTURES}:pole_in_parts", {}),
    "Pixels": ("ale_py:ALE/Pong-v5", {"envs": 2, "rollout": 64, "epochs": 1}),
}


def differences(_, name):
    """The largest in 300 steps of real play, each side with its own memory."""
    import gymnasium
    import numpy as np
    import onnxruntime

    from randori import load
    from subjects.fixtures import pole_in_parts

    source, settings = KINDS[name]
    train("ppo", source, "--iterations", 10, *flags(settings), out="run")
    about = cli("export", "run", "agent.onnx", "--json").json
    agent, session = load("run"), onnxruntime.InferenceSession("agent.onnx")
    env = pole_in_parts() if name == "Dict" else gymnasium.make(source)
    outputs, gaps, over = [each["name"] for each in about["outputs"]], {}, True
    for step in range(300):
        if over:
            (seen, info), memory = env.reset(seed=step), None
            theirs = np.zeros(agent.memory_size)
        given = {"observation": seen, "memory": theirs, "mask": info.get("action_mask")}
        given |= {f"observation.{k}": v for k, v in seen.items()} if name == "Dict" else {}
        feed = {p["name"]: np.array([given[p["name"]]], p["type"]) for p in about["inputs"]}
        found = {n: a[0] for n, a in zip(outputs, session.run(None, feed), strict=True)}
        ours = {"value": agent.value(seen, memory)}
        if "probabilities" in found:
            ours["probabilities"] = agent.probabilities(seen, memory, given["mask"])
        ours["action"], _ = agent.act(seen, memory, given["mask"], greedy=True)
        action, memory = agent.act(seen, memory, given["mask"])
        for key, value in ours.items():
            gaps[key] = max(gaps.get(key, 0), np.abs(found[key] - value).max())
        theirs = found.get("next_memory")
        seen, _, ended, cut, info = env.step(action)
        over = ended or cut
    return gaps


@table("serving-export", 3)
def exporting(measurements):
    keys = "action", "probabilities", "value"
    rows = [
        [name, *(f"{gaps[key]:.0e}".replace("0e+00", "0") if key in gaps else "" for key in keys)]
        for name, (gaps,) in measurements.together(
            {n: (differences, n) for n in KINDS}, [0]
        ).items()
    ]
    return Figures(["", *(f"`{key}`" for key in keys)], rows)
