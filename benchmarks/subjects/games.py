"""Games: what self-play learns in two minutes, honest intervals, exact figures, and speed."""

import math
import statistics
import time

from harness.common import cli, evaluated, pin, timed
from harness.tables import Figures, column, median, spreads, table

ZOO_TICTACTOE = "pettingzoo:classic/tictactoe-v3"


def shares(env, run, opponent):
    found = evaluated(env, run, "--opponent", opponent, "--episodes", 2000, "--seed", 1)
    return {name: found[name] / found["episodes"] for name in ("wins", "draws", "losses")}


def self_played(seed, env, opponents):
    done = timed("ppo", env, "--seed", seed, "--seconds", 120, out="run")
    return done.cost | {opponent: shares(env, "run", opponent) for opponent in opponents}


@table("games-tictactoe", 7, ZOO_TICTACTOE, ["random"])
@table("games-connect4", 7, "connect4", ["random", "mcts:100"])
def self_play(measurements, env, opponents):
    runs = measurements.repeat((self_played, env, opponents))
    rows = [
        [f"`{name}`", *spreads(column(runs, name), wins=".1%", draws=".1%", losses=".1%")]
        for name in opponents
    ]
    title = f"{env}, {median(runs, 'steps'):,.0f} steps, against"
    return Figures([title, "Wins", "Draws", "Losses"], rows)


ARENAS = 400
SETUPS = [  # True ratings, games for each pair, and draws.
    ((0, 100), 100, 0),
    ((0, 100), 20, 0),
    ((0, 400), 100, 0),
    ((0, 100, 200), 100, 0.8),
    ((0, 50, 200, 400), 40, 0.3),
    ((0, 300, 600, 900), 40, 0),
]


def covered(_, elos, games, draws):
    import randori
    from subjects.fixtures import Duel, of_strength

    held = []
    for seed in range(ARENAS):
        players, options = list(map(of_strength, elos)), {"env_args": {"draws": draws}}
        for rating in randori.arena(Duel, players, games=games, seed=seed, **options).ratings:
            low, high = rating.elo_ci95
            held.append(low <= int(rating.player) - statistics.mean(elos) <= high)
    return sum(held) / len(held)


@table("games-intervals", 3)
def intervals(measurements):
    found = measurements.together({setup: (covered, *setup) for setup in SETUPS}, [0])
    rows = [
        [", ".join(map(str, elos)), games, f"{draws:.0%}", f"{share:.1%}"]
        for (elos, games, draws), (share,) in found.items()
    ]
    header = "True Elo", "Games a pair", "Draws between equals", "Covered"
    return Figures(header, rows, seeds=f"{ARENAS} seeds")


def exploited(_, game):
    return cli("exploit", f"openspiel:{game}", "random", "--json").json


@table("games-exact", 0.3)
def exact(measurements):
    rows = []
    for game, known in [("kuhn_poker", "0.458333"), ("leduc_poker", "2.373611")]:
        found = measurements.measure((exploited, game))
        rows.append([game, f"{found['exploitability']:.6f}", found["exact"], known])
    return Figures(["`exploit` of `random`", "Measured", "Exact", "Known"], rows, seeds="No seed")


def millions_of_steps(seed, copies=4096, steps=2000):
    """Through an `EnvRunner`, which also gathers observations and checks each step and action."""
    pin()
    from randori.agents.player import NamedPlayer
    from randori.collect.runner import EnvRunner
    from randori.envs.builtin import Connect4
    from randori.envs.compiled_games.vector import CompiledGameVector
    from randori.players.scripts import RandomPlayer

    env = CompiledGameVector(Connect4(), copies)
    runner = EnvRunner(env, [NamedPlayer("random", RandomPlayer(env))])
    for _ in range(2):  # The first warms up.
        runner.reset(seed)
        began, runner.env_seconds = time.perf_counter(), 0
        for _ in range(steps):
            runner.choose()
            runner.advance()
    millions = steps * copies / 1e6
    return {
        "whole": millions / (time.perf_counter() - began),
        "alone": millions / runner.env_seconds,
    }


@table("games-steps", 0.5)
def steps(measurements):
    whole, alone = spreads(measurements.repeat((millions_of_steps,)), whole=".1f", alone=".1f")
    rows = [["With the `random` player", whole], ["The game alone", alone]]
    return Figures(["connect4 on one core", "Million steps/s"], rows)


def duel_with_bot(seed, games):
    """Our score against OpenSpiel's bot, and each side's milliseconds a move."""
    pin()
    import numpy as np
    import pyspiel

    from randori.envs.builtin import Connect4
    from randori.envs.compiled_games.kernel_state import kernel_state
    from randori.envs.compiled_games.vector import CompiledGameVector
    from randori.search.mcts import mcts

    def search(board):
        root, _records = kernel_state(board.records, 1000, is_depth_first=False)
        return mcts(root, 1000, (-1.0, 1.0), streams, 0, np.zeros(1, bool))[0]

    game, streams = pyspiel.load_game("connect_four"), np.array([seed], np.uint64)
    bot = pyspiel.MCTSBot(
        game, pyspiel.RandomRolloutEvaluator(1, seed), 2.0, 1000, 1000, True, seed, False
    )
    empty = CompiledGameVector(Connect4(), 1).rules.start()
    search(empty)
    points, seconds = 0, ([], [])
    for number in range(games):
        state, board = game.new_initial_state(), empty
        while not state.is_terminal():
            ours, began = state.current_player() == number % 2, time.perf_counter()
            action = search(board) if ours else bot.step(state)
            seconds[not ours].append(time.perf_counter() - began)
            state.apply_action(action)
            board = board.after(action)
        points += (state.returns()[number % 2] + 1) / 2
    ours, theirs = (1e3 * statistics.mean(each) for each in seconds)
    return {"score": points / games, "ours": ours, "theirs": theirs, "ratio": theirs / ours}


@table("games-mcts", 8)
def search(measurements, games=1500):
    runs = measurements.repeat((duel_with_bot, games))
    mean, total = statistics.mean(column(runs, "score")), games * len(runs)
    score = f"{mean:.1%} ± {1.96 * 0.5 / math.sqrt(total):.1%} over {total:,} games"
    ours, theirs = spreads(runs, ours=".2f", theirs=".2f")
    rows = [
        ["`mcts:1000`", ours, f"{median(runs, 'ratio'):.1f}x", score],
        ["OpenSpiel's C++ bot", theirs, "1.0x", ""],
    ]
    return Figures(["connect4", "Milliseconds a move", "Speed", "Score"], rows)
