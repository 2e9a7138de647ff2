"""A trained agent outside training: the same moves everywhere, its levels, and `balance`."""

import contextlib
import itertools
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness.common import FRESH, GAMES, ROOT, cli, execute, match, train, untuned
from harness.jobs import kept
from harness.tables import Figures, table

HEX, PIG = f"{GAMES}:Hex", f"{GAMES}:Pig"
STEPS = {"connect4": 1_000_000, HEX: 150_000}
STRENGTHS = 0, 0.2, 0.4, 0.6, 0.8, 1
POSITIONS = 200


def agent_for(env, seed):
    """An `alphazero` run, which the jobs of one table share."""

    def make(path):
        train("alphazero", env, "--steps", STEPS[env], "--seed", seed, out="run")
        shutil.move("run", path)

    return str(kept(f"agent-{list(STEPS).index(env)}-{seed}", make))


def positions():
    """Lines of Connect Four that are not over, and the games that they lead to."""
    import numpy as np

    from randori.envs.builtin.board_games import Connect4

    for seed in itertools.count():
        rng, game, line, mask = np.random.default_rng(seed), Connect4(), [], np.zeros(7, bool)
        game.reset()
        for _ in range(seed % 25):
            game.legal_actions(mask)
            line.append(int(rng.choice(np.flatnonzero(mask))))
            if game.step(line[-1], np.zeros(2)):
                break
        else:
            yield line, game


@contextlib.contextmanager
def served(*arguments):
    from randori.client import Client

    command = [sys.executable, "-m", "randori", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(m[1] for line in process.stderr if (m := re.search(r"at (\S+)\. ", line)))
            with Client(url) as client:
                yield client
        finally:
            process.kill()


def same_moves(seed):
    import randori

    run = agent_for("connect4", seed)
    lines, games = zip(*itertools.islice(positions(), POSITIONS), strict=True)
    Path("lines").write_text("\n".join(" ".join(map(str, line)) or "-" for line in lines))
    said = cli("analyse", "connect4", run, "--positions", "lines", "--json").output
    rated = [json.loads(line)["action"] for line in said.splitlines()]
    agent = randori.load(run)

    def measured(choose, items):
        choose(items[0])
        moves, seconds = [], []
        for item in items:
            began = time.perf_counter()
            moves.append(choose(item))
            seconds.append(time.perf_counter() - began)
        return agreement(moves), 1e3 * statistics.median(seconds)

    def agreement(moves):
        return statistics.mean(a == b for a, b in zip(moves, rated, strict=True))

    found = {"`agent.act(game)`": measured(lambda game: agent.act(game)[0], games)}
    with served(run, "--env", "connect4") as client:
        found["`/v1/move`"] = measured(lambda line: client.move(line)["action"], lines)
    randori.export(run, "agent.onnx", js=True)
    job = {"rows": 6, "columns": 7, "line": 4, "falls": True, "options": {}, "lines": lines}
    Path("job.json").write_text(json.dumps(job))
    done = execute("node", ROOT / "tests/exporting/js/moves.mjs", Path.cwd(), "job.json")
    moves = [each["action"] for each in json.loads(done.output)]
    return found | {"JavaScript": (agreement(moves), 1e3 * done.seconds / POSITIONS)}


@table("shipping-moves", 4)
def moves(measurements):
    (found,) = measurements.repeat((same_moves,), untuned(1))
    rows = [[name, f"{same:.1%}", f"{ms:.0f}"] for name, (same, ms) in found.items()]
    return Figures(["600 simulations", "The same move", "Milliseconds a move"], rows)


def ladder(seed, env):
    run = agent_for(env, seed)
    names = [f"{run}@strength={strength}" for strength in STRENGTHS]
    return [match(env, above, below, 200)["score"] for below, above in itertools.pairwise(names)]


@table("shipping-levels", 8)
def levels(measurements):
    games = {"`connect4`": "connect4", "Hex in Python": HEX}
    found = measurements.together({n: (ladder, env) for n, env in games.items()}, untuned(1))
    rows = [[name, *(f"{score:.1%}" for score in scores)] for name, (scores,) in found.items()]
    return Figures(["Against the strength below", *map(str, STRENGTHS[1:])], rows)


def balance_of(seed, env, player, games, *arguments):
    player = agent_for(env, seed) + "@simulations=100" if player == "alphazero" else player
    arguments = "--games", games, "--seed", FRESH, "--json", *arguments
    found = cli("balance", env, player, *arguments).json
    return found["seats"][0] | {"draw_share": found["draw_share"]}


@table("shipping-balance", 6)
def balance(measurements):
    from subjects.python_games import optimal_pig

    nim = "openspiel:nim(is_misere=false,pile_sizes={})"
    known = {  # Seat 0's score under perfect play, and the job.
        "Nim from 1, 2 and 4": ("100%", nim.format("1;2;4"), "minimax:7", 100),
        "Nim from 1, 2 and 3": ("0%", nim.format("1;2;3"), "minimax:7", 100),
        "Tic-tac-toe": ("50%, all drawn", "tictactoe", "expert", 200),
        "Hex": ("100%", HEX, "alphazero", 100),
        "Pig to 50": (f"{optimal_pig()[1]:.1%}", PIG, f"{GAMES}:best_at_pig", 4000),
    }
    jobs = {name: (balance_of, *job) for name, (_, *job) in known.items()}
    rows = []
    for name, (run,) in measurements.together(jobs, untuned(1)).items():
        player = f"`{known[name][2].rpartition('py:')[2]}`"
        found = "{:.1%} ({:.1%} to {:.1%})".format(run["score"], *run["score_ci95"])
        rows.append([name, player, known[name][0], found, f"{run['draw_share']:.0%}"])
    return Figures(["", "Player", "Seat 0 in theory", "Found", "Draws"], rows)
