"""How well MuZero and AlphaZero play after a set time, with their presets and no expert data.

Usage: planning.py [--positions FOLDER] [PART...]. The folder holds solved Connect Four positions.
"""

import argparse
import functools
import json
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from common import SEEDS, flags, randori, show, spread

from randori import exploit, load
from randori.api.configs import preset_for
from randori.envs.builtin.board_games import TicTacToe
from randori.envs.positions import OVER

FRESH = "--seed", 1000, "--json"
HEADER = "Steps", "Seconds", "Peak MB"


def trained(folder, algorithm, env, *arguments):
    """The run, and the finished process."""
    run = tempfile.mkdtemp(dir=folder)
    return run, randori("train", algorithm, env, "--out", run, "--json", *arguments)


def within(folder, algorithm, env, seconds, *arguments):
    """Train for the preset's budget, or for `seconds` if those run out first."""
    limits = "--steps", preset_for(algorithm, env)["budget"], "--seconds", seconds
    return trained(folder, algorithm, env, *limits, *arguments)


def together(work, jobs):
    """For runs that are measured in steps, and not timed."""
    with ThreadPoolExecutor(len(SEEDS)) as pool:
        return list(pool.map(work, jobs))


def cost(done):
    steps, seconds = (statistics.median(d.json[key] for d in done) for key in ("steps", "seconds"))
    return f"{steps:,.0f}", f"{seconds:.0f}", f"{max(each.peak_megabytes for each in done):,.0f}"


def lines_lost(agent, seat):
    """Of all the games that any opponent could make it play, how many it loses, and their count."""

    @functools.cache
    def count(board):
        if board.mover() == OVER:
            return np.array([board.payoff(seat) < 0, 1])
        moves = board.legal()
        if board.mover() == seat:
            moves = [agent.act(board.observation(), mask=np.isin(range(9), moves), seat=seat)[0]]
        return sum(count(board.after(move)) for move in moves)

    return count(TicTacToe.empty)


def tictactoe(folder, _):
    rows = []
    for seed in SEEDS:
        run, done = trained(folder, "muzero", "tictactoe", "--seconds", 60, "--seed", seed)
        lost = ["{} of {}".format(*lines_lost(load(run), seat)) for seat in (0, 1)]
        bare = sum(lines_lost(load(run).with_simulations(0), seat)[0] for seat in (0, 1))
        gap = exploit("tictactoe", run).exploitability
        rows.append([seed, *lost, f"{gap:g}", bare, *cost([done])])
    show(
        ["Seed", "Lines lost as X", "As O", "Exploitability", "Lost by the bare policy", *HEADER],
        rows,
    )


def cartpole(folder, _):
    def run(seed, settings, *limits):
        limits = "--steps", 100_000, "--stop-return", 475, *limits, *flags(settings)
        run, done = trained(folder, "muzero", "CartPole-v1", "--seed", seed, *limits)
        return randori("eval", "CartPole-v1", run, *FRESH).json["results"][0]["return_mean"], done

    def row(name, runs, timed):
        returns, done = zip(*runs, strict=True)
        reached = sum(each.json["return_mean"] >= 475 for each in done)
        steps = spread([each.json["steps"] for each in done], ",.0f")
        seconds = spread([each.json["seconds"] for each in done], ".0f") if timed else ""
        return (
            name,
            f"{reached} of {len(done)}",
            spread(returns, ".0f"),
            steps,
            seconds,
            cost(done)[2],
        )

    rows = [row("Values and policies", [run(s, {}, "--seconds", 240) for s in SEEDS], True)]
    less = {"reanalyse_share": 0}, {"reanalyse_share": 0, "reanalyse_values": False}
    runs = together(lambda job: run(*job), [(seed, each) for seed in SEEDS for each in less])
    rows += [row("Values", runs[::2], False), row("None", runs[1::2], False)]
    show(["Reanalyse", "Reached 475", "Then, on fresh episodes", *HEADER], rows)


def score(env, run, opponent, games, *more):
    pair = randori("arena", env, run, opponent, "--games", games, *FRESH, *more).json["pairs"][0]
    return pair["wins"], pair["draws"], pair["losses"]


def against_mcts(run, *more):
    wins, draws, losses = score("connect4", run, "mcts:1000", 400, *more)
    return f"{(wins + draws / 2) / 400:.1%} ({wins}, {draws}, {losses})"


def mistakes(folder, player, positions, simulations):
    """The share of each set's positions in which the move has a worse outcome than the best."""
    sets = [
        [json.loads(line) for line in path.read_text().splitlines()]
        for path in sorted(positions.glob("*.jsonl"))
    ]
    lines = (" ".join(str(int(move) - 1) for move in each["moves"]) for s in sets for each in s)
    (file := Path(folder, "positions.txt")).write_text("\n".join(lines))
    arguments = "--positions", file, "--simulations", simulations, "--json"
    said = iter(randori("analyse", "connect4", player, *arguments).output.splitlines())
    shares = [
        np.mean(
            [np.sign(p["q"][json.loads(next(said))["action"]]) < np.sign(p["score"]) for p in s]
        )
        for s in sets
    ]
    return f"{np.mean(shares):.2%} ({' '.join(f'{share:.1%}' for share in shares)})"


def connect4(algorithm, folder, positions):
    run, done = within(folder, algorithm, "connect4", 1200)
    rows = [
        [
            count,
            against_mcts(run, "--simulations", count),
            mistakes(folder, run, positions, count) if positions else "no --positions",
            *cost([done]),
        ]
        for count in (load(run).style.simulations, 0)
    ]
    titles = "Score against mcts:1000 (wins, draws, losses)", "Mistakes (by set)"
    show([f"{algorithm}: simulations", *titles, *HEADER], rows)


def dots(folder, _):
    env, rows = "openspiel:dots_and_boxes", []
    for algorithm in ("muzero", "alphazero"):
        runs = [within(folder, algorithm, env, 180, "--seed", seed) for seed in SEEDS]
        wins = [score(env, run, "random", 1000)[0] / 1000 for run, _ in runs]
        rows.append([algorithm, spread(wins, ".1%"), *cost([done for _, done in runs])])
    show(["dots_and_boxes", "Wins against random", *HEADER], rows)


def traffic(folder, _):
    runs = together(lambda seed: trained(folder, "muzero", "traffic", "--seed", seed), SEEDS)
    players = "expert", *(run for run, _ in runs)
    expert, *own = (
        r["return_mean"] for r in randori("eval", "traffic", *players, *FRESH).json["results"]
    )
    row = [spread(own, ",.0f"), f"{expert:,.0f}", *cost([done for _, done in runs])[::2]]
    show(["traffic: muzero", "expert", *HEADER[::2]], [row])


PARTS = {
    "tictactoe": tictactoe,
    "cartpole": cartpole,
    "traffic": traffic,
    "dots": dots,
    "muzero-connect4": functools.partial(connect4, "muzero"),
    "alphazero-connect4": functools.partial(connect4, "alphazero"),
}
# So that no run's time goes on compiling.
WARM_UPS = ("muzero", "tictactoe"), ("muzero", "CartPole-v1"), ("alphazero", "connect4")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--positions", type=Path)
    parser.add_argument("--keep", type=Path, help="A folder in which to leave the runs.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for algorithm, env in WARM_UPS:
            trained(scratch, algorithm, env, "--updates", 1, "--set", "replay_fill=1")
        for part in given.parts or PARTS:
            PARTS[part](given.keep or scratch, given.positions)
