"""How well MuZero and AlphaZero play after a set time, with default settings and no expert data."""

import json
import statistics
from pathlib import Path

from harness.common import GAMES, ROOT, cli, match, mean_return, timed, train, untuned
from harness.jobs import FailureError
from harness.tables import Figures, highest_peak, medians, spreads, table

DOTS = "openspiel:dots_and_boxes"
COSTS = "Steps", "Seconds", "Peak MB"


def within(algorithm, env, seconds, seed, *arguments):
    """Train "run" for so many `seconds`."""
    return timed(algorithm, env, "--seconds", seconds, "--seed", seed, *arguments, out="run").cost


def costs(runs):
    return *medians(runs, steps=",.0f", training=",.0f"), highest_peak(runs)


def lines_lost(agent, seat):
    """Of all the games that any opponent could make it play, how many it loses, and their count."""
    import numpy as np

    from randori.envs.builtin.board_games import TicTacToe
    from randori.envs.compiled_games.vector import CompiledGameVector
    from randori.envs.game_state import OVER

    counts = {}

    def count(board):
        if board.knowledge() not in counts:
            counts[board.knowledge()] = count_anew(board)
        return counts[board.knowledge()]

    def count_anew(board):
        if board.mover() == OVER:
            return np.array([board.payoff(seat) < 0, 1])
        moves = board.legal()
        if board.mover() == seat:
            moves = [agent.act(board.observation(), mask=np.isin(range(9), moves), seat=seat)[0]]
        return sum(count(board.after(move)) for move in moves)

    return count(CompiledGameVector(TicTacToe(), 1).rules.start()).tolist()


def games_lost(run, bare=False):
    """From both seats. A `bare` agent does not search."""
    from randori import load

    agent = load(run).with_simulations(0) if bare else load(run)
    return sum(lines_lost(agent, seat)[0] for seat in (0, 1))


def balanced(seed):
    done = train(
        "muzero", "CartPole-v1", "--seed", seed, "--steps", 100_000, "--stop-return", 475, out="run"
    )
    fresh = mean_return("CartPole-v1", "run", "--episodes", 20)
    return done.cost | {"last": done.json["return_mean"], "fresh": fresh}


@table("planning-cartpole", 3)
def cartpole(measurements):
    runs = measurements.together({"": (balanced,)}, untuned(5))[""]
    reached = f"{sum(run['last'] >= 475 for run in runs)} of {len(runs)}"
    row = reached, *spreads(runs, steps=",.0f", training=".0f", fresh=".0f"), highest_peak(runs)
    header = "Reached 475", "Steps, up to 100,000", "Seconds", "Then, on fresh episodes"
    return Figures([*header, "Peak MB"], [row])


def positions_in(options):
    if not (options.positions and any(options.positions.glob("*.jsonl"))):
        raise FailureError("This needs --positions, a folder of solved Connect Four positions.")
    return str(options.positions)


def mistakes(player, positions, simulations, every=1):
    """The mean over the sets of the share of moves with a worse outcome than the best."""
    sets = [
        [json.loads(line) for line in path.read_text().splitlines()[::every]]
        for path in sorted(Path(positions).glob("*.jsonl"))
    ]
    lines = (" ".join(str(int(move) - 1) for move in each["moves"]) for s in sets for each in s)
    Path("positions.txt").write_text("\n".join(lines))
    arguments = "--positions", "positions.txt", "--simulations", simulations, "--json"
    said = map(json.loads, cli("analyse", "connect4", player, *arguments).output.splitlines())

    def outcome(score):
        return (score > 0) - (score < 0)

    return statistics.mean(
        statistics.mean(outcome(p["q"][next(said)["action"]]) < outcome(p["score"]) for p in s)
        for s in sets
    )


def at_connect4(seed, algorithm, seconds, positions):
    cost = within(algorithm, "connect4", seconds, seed)
    from randori import load

    played = [
        match("connect4", "run", "mcts:1000", 200, "--simulations", count)
        | {"simulations": count, "mistakes": mistakes("run", positions, count)}
        for count in (load("run").search_config.simulations, 0)
    ]
    return cost | {"played": played}


@table("planning-connect4", 24)
def connect4(measurements):
    rows, positions = [], positions_in(measurements.options)
    seconds = 1200 * measurements.options.time_share
    jobs = {each: (at_connect4, each, seconds, positions) for each in ("muzero", "alphazero")}
    for algorithm, (run,) in measurements.together(jobs, untuned(1)).items():
        for played in run["played"]:
            name, *cost = [f"`{algorithm}`", *costs([run])] if played["simulations"] else [""] * 4
            record = "{score:.1%} ({wins}, {draws}, {losses})".format(**played)
            rows.append([name, played["simulations"], record, f"{played['mistakes']:.2%}", *cost])
    header = "Simulations", "Against `mcts:1000` (wins, draws, losses)", "Mistakes"
    return Figures(["", *header, *COSTS], rows)


def at_own_game(seed, env, seconds):
    cost = within("alphazero", env, seconds, seed)
    return cost | match(env, "run", "mcts:1000", 60)


@table("planning-own-games", 20)
def own_games(measurements):
    games = {
        "Connect Four in Python": f"{GAMES}:ConnectFour",
        "Hex in Python": f"{GAMES}:Hex",
        "`openspiel:connect_four`": "openspiel:connect_four",
    }
    seconds = 300 * measurements.options.time_share
    jobs = {name: (at_own_game, env, seconds) for name, env in games.items()}
    found = measurements.turns(jobs, untuned(1))
    rows = [
        [name, "{score:.1%} ({wins}, {draws}, {losses})".format(**run), *costs([run])]
        for name, (run,) in found.items()
    ]
    return Figures(["`alphazero`", "Against `mcts:1000` (wins, draws, losses)", *COSTS], rows)


def dots_won(seed, algorithm):
    cost = within(algorithm, DOTS, 180, seed, "--config", ROOT / "examples/dots_and_boxes.toml")
    return cost | {"wins": match(DOTS, "run", "random", 1000)["wins"] / 1000}


@table("planning-dots", 20)
def dots(measurements):
    found = measurements.turns({f"`{name}`": (dots_won, name) for name in ("muzero", "alphazero")})
    rows = [[name, *spreads(runs, wins=".1%"), *costs(runs)] for name, runs in found.items()]
    return Figures(["", "Wins against `random`", *COSTS], rows)


def traffic_returns(seed):
    cost = train("muzero", "traffic", "--seed", seed, out="run").cost
    found = {player: mean_return("traffic", player) for player in ("run", "expert")}
    return cost | found | {"gain": found["run"] - found["expert"]}


@table("planning-traffic", 10)
def traffic(measurements):
    runs = measurements.together({"": (traffic_returns,)})[""]
    row = *spreads(runs, run=",.0f"), *medians(runs, expert=",.0f"), *costs(runs)[::2]
    return Figures(["`muzero`", "`expert`", *COSTS[::2]], [row])
