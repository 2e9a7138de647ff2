"""Serving: learning over HTTP, calls a second, memory, and exported files.

Name some of learning, calls, memory and exporting to run only those. Linux only.
"""

import asyncio
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
from common import SEEDS, flags, randori, show, spread

from randori import load
from randori.client import Client, ServerError

POLE = "CartPole-v1"
SPACES = 'observation = { type = "box", shape = [4] }\naction = { type = "discrete", n = 2 }'
SEEN, SECONDS = [0.0123456789, -0.123456789, 0.0234567891, 0.234567891], 10


@contextlib.contextmanager
def serving(folder, *arguments):
    command = [sys.executable, "-m", "randori", "serve", *map(str, arguments), "--port", "0"]
    with (log := folder / "log").open("w") as errors:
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


def learning(folder):
    """One client, with one call for each step. The time runs from the start of the server."""
    (file := folder / "spaces.toml").write_text(SPACES)
    rows = []
    for name, algorithm, spaces in [
        ("`ppo`, `--spaces CartPole-v1`", "ppo", POLE),
        ("`ppo`, a file and so no preset", "ppo", file),
        ("`impala`, likewise", "impala", file),
    ]:
        found = []
        for seed in SEEDS:
            run, began = folder / f"{len(rows)}-{seed}", time.perf_counter()
            options = "--learn", algorithm, "--spaces", spaces, "--out", run, "--seed", seed
            with serving(folder, *options) as (url, _), Client(url) as client:
                steps = play_until(client, seed, goal=475, deadline=began + 180)
                seconds = time.perf_counter() - began
            (fresh,) = randori("eval", POLE, run, "--seed", 1000, "--json").json["results"]
            found.append((seconds, steps, fresh["return_mean"]))
        rows.append([name, *(spread(each, ",.0f") for each in zip(*found, strict=True))])
    show([f"{POLE} over HTTP", "Seconds", "Steps", "Return"], rows)


def play_until(client, seed, goal, deadline):
    """Up to a mean of `goal` over 20 episodes. Returns the steps."""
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
    return len(waits) / SECONDS, 1000 * np.quantile(waits, 0.99)


def in_batches(client, size=256):
    episodes, began, count = client.batch([(None, "start", {})] * size), time.perf_counter(), 0
    while time.perf_counter() < began + SECONDS:
        body = {"observation": SEEN, "reward": 1.0}
        assert set(client.batch((each, "act", body) for each in episodes)) <= {0, 1}
        count += size
    return count / (time.perf_counter() - began)


def calls(folder):
    for memory in "none", "lstm":
        own = "--out", folder / memory, "--iterations", 2, *flags({"memory": memory})
        randori("train", "ppo", POLE, *own)
    rows = []
    for name, options in [
        ("An agent", [folder / "none"]),
        ("With an LSTM", [folder / "lstm"]),
        ("While `ppo` learns", ["--learn", "ppo", "--spaces", POLE, "--out", folder / "none"]),
    ]:
        found = []
        for _ in SEEDS:
            with serving(folder, *options) as (url, _), Client(url) as client:
                names = [client.start().name for _ in range(32)]
                found.append((*asyncio.run(singly(url, names)), in_batches(client)))
        rows.append([name, *(spread(each, ",.0f") for each in zip(*found, strict=True))])
    show(["", "Single calls/s", "99% within, ms", "Actions/s in batches of 256"], rows)


def memory(folder):
    """Episodes of three actions, of which every tenth is left without an end."""
    rows = []
    for name, limit in ("`idle_seconds=1`", 1), ("The default, in which none expires", 300):
        options = "--learn", "ppo", "--spaces", POLE, "--out", folder / str(limit)
        sizes, statuses = [], set()
        with (
            serving(folder, *options, "--limit", f"idle_seconds={limit}") as (url, process),
            Client(url) as client,
        ):
            for _ in range(1000):
                episodes = client.batch([(None, "start", {})] * 100)
                for kind, chosen in [("act", episodes)] * 3 + [("end", episodes[10:])]:
                    replies = client.batch((e, kind, {"observation": SEEN}) for e in chosen)
                    statuses |= {r.status for r in replies if isinstance(r, ServerError)}
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes.append(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) * 1024 / 1e6)
        quarters = (statistics.median(sizes[n - 10 : n]) for n in (250, 500, 1000))
        rows.append([name, *(f"{each:.0f}" for each in quarters), sorted(statuses) or "None"])
    show(["MB after so many episodes", "25,000", "50,000", "100,000", "Refusals"], rows)


KINDS = {
    "MLP": (POLE, {}),
    "LSTM": (POLE, {"memory": "lstm"}),
    "Continuous": ("Pendulum-v1", {}),
    "Masks": ("Taxi-v4", {}),
    "Dict": (f"{__file__}:pole_in_parts", {}),
    "Pixels": ("ale_py:ALE/Pong-v5", {"envs": 2, "rollout": 64, "epochs": 1}),
}


def pole_in_parts():
    parts = {name: gymnasium.spaces.Box(-9, 9, (2,)) for name in ("cart", "pole")}
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make(POLE),
        lambda seen: {"cart": seen[:2], "pole": seen[2:]},
        gymnasium.spaces.Dict(parts),
    )


def exporting(folder):
    """The largest difference in 300 steps of real play, each side with its own memory."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    rows = []
    for name, (source, settings) in KINDS.items():
        run, file = folder / name, folder / f"{name}.onnx"
        randori("train", "ppo", source, "--out", run, "--iterations", 10, *flags(settings))
        about = randori("export", run, file, "--json").json
        agent, session = load(run), onnxruntime.InferenceSession(file)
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
        keys = "action", "probabilities", "value"
        rows.append([name, *(f"{gaps[k]:.0e}" if k in gaps else "" for k in keys)])
    show(["Largest difference", "`action`", "`probabilities`", "`value`"], rows)


PARTS = learning, calls, memory, exporting

if __name__ == "__main__":
    parts = {part.__name__: part for part in PARTS}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
