"""Games: exact figures, honest intervals, speed, and what self-play learns in two minutes.

Name some of exact, coverage, steps, mcts, connect4 and tictactoe to run only those.
"""

import os
import statistics
import sys
import tempfile
import time

import numpy as np
import pyspiel
from common import SEEDS, randori, show, spread

import randori as library
from randori.envs.builtin import Connect4
from randori.players.player import Entrant
from randori.players.scripts import RandomPlayer
from randori.players.table import Table
from randori.search.mcts import mcts


def exact():
    rows = []
    for game, known in [("kuhn_poker", "0.458333"), ("leduc_poker", "2.373611")]:
        found = randori("exploit", f"openspiel:{game}", "random", "--json").json
        rows.append([game, f"{found['exploitability']:.6f}", found["exact"], known])
    show(["`exploit` of `random`", "Measured", "Exact", "Known"], rows)


class Duel(library.Game):
    """Each seat names its strength, and the Elo formula then decides the game."""

    actions = 20

    def __init__(self, draws):
        self.draws = draws  # The share of the possible draws that happen.

    def reset(self):
        self.named = []
        return [0]

    def step(self, action):
        self.named.append(action)
        if len(self.named) == 1:
            return [0], [0, 0], False
        score = 1 / (1 + 10 ** (50 * (action - self.named[0]) / 400))
        half, luck = self.draws * min(score, 1 - score), self.rng.random()
        outcome = 1 if luck < score - half else 0 if luck < score + half else -1
        return [0], [outcome, -outcome], True

    def legal_actions(self):
        return range(self.actions)

    def to_move(self):
        return len(self.named)


def of_strength(elo):
    def player():
        return elo // 50

    player.__name__ = str(elo)
    return player


def coverage(arenas=400):
    rows = []
    for elos, games, draws in [
        ([0, 100], 100, 0),
        ([0, 100], 20, 0),
        ([0, 400], 100, 0),
        ([0, 100, 200], 100, 0.8),
        ([0, 50, 200, 400], 40, 0.3),
        ([0, 300, 600, 900], 40, 0),
    ]:
        covered = []
        for seed in range(arenas):
            players, options = list(map(of_strength, elos)), {"env_args": {"draws": draws}}
            for rating in library.arena(Duel, players, games=games, seed=seed, **options).ratings:
                low, high = rating.elo_ci95
                covered.append(low <= int(rating.player) - np.mean(elos) <= high)
        rows.append([", ".join(map(str, elos)), games, f"{draws:.0%}", f"{np.mean(covered):.1%}"])
    show(["True Elo", "Games a pair", "Draws between equals", "Covered"], rows)


def steps(copies=4096):
    """Through a table, which also gathers the observations and checks every step and action."""
    env, rates = Connect4(copies), []
    table = Table(env, [Entrant("random", RandomPlayer(env))])
    for seed in [0, *SEEDS]:  # The first warms up.
        table.reset(seed)
        began, table.env_seconds = time.perf_counter(), 0
        for _ in range(2000):
            table.choose()
            table.advance()
        rates.append([2e-3 * copies / s for s in (time.perf_counter() - began, table.env_seconds)])
    whole, alone = zip(*rates[1:], strict=True)
    rows = [
        ["With the `random` player", spread(whole, ".1f")],
        ["The game alone", spread(alone, ".1f")],
    ]
    show(["connect4 on one core", "Million steps/s"], rows)


def duel_with_bot(seed, games):
    """Our score against OpenSpiel's bot, and each side's seconds a move."""
    game, streams = pyspiel.load_game("connect_four"), np.array([seed], np.uint64)
    bot = pyspiel.MCTSBot(
        game, pyspiel.RandomRolloutEvaluator(1, seed), 2.0, 1000, 1000, True, seed, False
    )
    mcts(Connect4.empty, 1, (-1.0, 1.0), streams, 0)
    points, seconds = 0, ([], [])
    for number in range(games):
        state, board = game.new_initial_state(), Connect4.empty
        while not state.is_terminal():
            ours, began = state.current_player() == number % 2, time.perf_counter()
            action = mcts(board, 1000, (-1.0, 1.0), streams, 0)[0] if ours else bot.step(state)
            seconds[not ours].append(time.perf_counter() - began)
            state.apply_action(action)
            board = board.after(action)
        points += (state.returns()[number % 2] + 1) / 2
    return points / games, *map(statistics.mean, seconds)


def search(games=1500):
    scores, ours, theirs = zip(*(duel_with_bot(seed, games) for seed in SEEDS), strict=True)
    reach = 1.96 * 0.5 / np.sqrt(games * len(SEEDS))
    score = f"{np.mean(scores):.1%} ± {reach:.1%} over {games * len(SEEDS):,} games"
    ratios = [slow / quick for quick, slow in zip(ours, theirs, strict=True)]
    rows = [
        [
            "`mcts:1000`",
            spread([1e3 * s for s in ours], ".2f"),
            f"{statistics.median(ratios):.1f}x",
            score,
        ],
        ["OpenSpiel's C++ bot", spread([1e3 * s for s in theirs], ".2f"), "1.0x", ""],
    ]
    show(["connect4", "Milliseconds a move", "Speed", "Score"], rows)


def self_play(env, opponents):
    records, totals = {opponent: [] for opponent in opponents}, []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as run:
            flags = "--out", run, "--seed", seed, "--seconds", 120, "--json"
            totals.append(randori("train", "ppo", env, *flags).json["steps"])
            for opponent in opponents:
                flags = "--opponent", opponent, "--episodes", 2000, "--seed", 1, "--json"
                records[opponent].append(randori("eval", env, run, *flags).json["results"][0])
    rows = [
        [
            f"`{opponent}`",
            *(
                spread([r[name] / r["episodes"] for r in found], ".1%")
                for name in ("wins", "draws", "losses")
            ),
        ]
        for opponent, found in records.items()
    ]
    show([f"{env}, {statistics.median(totals):,} steps, against", "Wins", "Draws", "Losses"], rows)


def on_one_core(part):
    def pinned():
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(cores)])
        part()
        os.sched_setaffinity(0, cores)

    return pinned if hasattr(os, "sched_setaffinity") else part


PARTS = {
    "exact": exact,
    "coverage": coverage,
    "steps": on_one_core(steps),
    "mcts": on_one_core(search),
    "connect4": lambda: self_play("connect4", ["random", "mcts:100"]),
    "tictactoe": lambda: self_play("pettingzoo:classic/tictactoe-v3", ["random"]),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
