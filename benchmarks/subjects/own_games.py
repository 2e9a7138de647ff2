"""Search in games that users bring: its speed, and its strength with dice and hidden cards."""

import random
import time

import numpy as np
from harness.common import (
    FIRST_RELEASE,
    FRESH,
    GAMES,
    ROOT,
    evaluated,
    first_release,
    flags,
    results,
    timed,
    train,
)
from harness.jobs import kept
from harness.tables import Figures, column, lead, median, spread, table

SIMULATIONS = 16
# The first release's settings for a user's game and for its `connect4`, so that the work is equal.
_COMMON = {"simulations": SIMULATIONS, "latent": 0, "reanalyse_values": False, "td_steps": 5}
_COMMON |= {"eval_opponent": "none"}
OWN = _COMMON | {"envs": 128, "rollout": 8, "opening": 6, "hidden": [256, 128], "bins": 11}
OWN |= {"updates_per_step": 0.02, "minibatch": 128}
BUILT_IN = _COMMON | {"envs": 1024, "rollout": 2, "opening": 12, "hidden": [768, 64], "bins": 5}
BUILT_IN |= {"updates_per_step": 0.005, "minibatch": 1024, "normalise_observations": False}
BUILT_IN |= {"eval_steps": "none"}


def simulations_per_second(seed, env, settings, steps, is_old):
    """In the second half of a training run, learning included."""
    source = (first_release() if is_old else ROOT) / "src"
    arguments = "--steps", steps, "--seed", seed, *flags(settings)
    train("alphazero", env, *arguments, out="run", PYTHONPATH=str(source))
    lines = results("run")
    first, last = lines[(len(lines) - 1) // 2], lines[-1]
    return SIMULATIONS * (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def late_over_early(seed):
    """The time of a simulation after 40 moves of Hex on 9 by 9, over that after 4."""
    from randori.registry import environments

    rng, seconds = random.Random(seed), {4: 0.0, 40: 0.0}
    with environments.opened(f"{GAMES}:Hex", 1, {"size": 9}) as env:
        env.reset(np.uint64([seed]))
        for _ in range(100):
            line = [env.position(0)]
            while len(line) <= 40 and line[-1].mover() >= 0:
                line.append(line[-1].after(rng.choice(line[-1].legal())))
            for moves in seconds if line[-1].mover() >= 0 else ():
                actions, began = rng.choices(line[moves].legal(), k=200), time.perf_counter()
                for action in actions:
                    line[moves].sample(action, 0.5)
                seconds[moves] += time.perf_counter() - began
    return seconds[40] / seconds[4]


@table("own-games-speed", 4, compares_times=True)
def speed(measurements):
    four, compiled = f"{GAMES}:ConnectFour", f"{ROOT}/examples/connect_four.py:ConnectFour"
    cases = {  # The game and steps then, the game and steps now, and the settings.
        "Connect Four in Python": (four, 5120, four, 24_000, OWN),
        "Hex in Python": (f"{GAMES}:Hex", 5120, f"{GAMES}:Hex", 24_000, OWN),
        "`openspiel:connect_four`": (
            *("openspiel:connect_four", 14_000, "openspiel:connect_four", 32_000),
            OWN,
        ),
        "Connect Four as a `CompiledGame`": ("connect4", 50_000, compiled, 50_000, BUILT_IN),
    }
    rows = []
    for name, (old, old_steps, new, steps, settings) in cases.items():
        jobs = {
            "then": (simulations_per_second, old, settings, old_steps, True),
            "now": (simulations_per_second, new, settings, steps, False),
        }
        then, now = map(median, measurements.turns(jobs, seeds=[FRESH, FRESH + 1]).values())
        rows.append([name, f"{now:,.0f}", f"{then:,.0f}", lead(now / then)])
    late = measurements.measure((late_over_early,), FRESH)
    rows.append(["A simulation's cost at move 40 over move 4, in Python", "", "", f"{late:.2f}x"])
    return Figures(["Game", "Simulations/s", f"At {FIRST_RELEASE}", "Ratio"], rows)


def pig_run(seed, algorithm):
    limits = "--seconds", 180, "--seed", seed
    run = kept(algorithm, lambda out: timed(algorithm, f"{GAMES}:Pig", *limits, out=out))
    return {"run": str(run), "steps": results(run)[-1]["steps"]}


def pig_score(seed, run):
    """The agent searches every position once, and the chances are then exact."""
    import randori
    from randori.agents.dispatch import act_input_at
    from randori.agents.player import NamedPlayer
    from randori.envs.adapters.lookahead import Lookahead
    from randori.maths.rng import spawn
    from randori.registry import environments
    from subjects.python_games import GOAL, Pig, pig_win_chance

    class Midway(Pig):
        def reset(self):
            (self.own, self.other, self.stake), self.mover = self.start, 0
            return list(self.start)

    def position(start):
        game.start = start
        return lookahead.start(0, rng)

    game, rng, holds = Midway(), np.random.default_rng(0), np.zeros((GOAL,) * 3, bool)
    game.start = 0, 0, 0
    lookahead, player = Lookahead(game, Midway), NamedPlayer("agent", randori.load(run))
    starts = np.array([each for each in np.ndindex(holds.shape) if 1 < each[2] < GOAL - each[0]])
    with environments.opened(Pig, 1, {}) as env:
        for number, batch in enumerate(np.array_split(starts, 200)):
            positions = [position(tuple(each)) for each in batch.tolist()]
            turn = act_input_at(env.layout, positions, player, spawn(seed + number, len(batch)))
            holds[*batch.T] = player.player.choose(turn).actions
    return pig_win_chance(holds)


@table("own-games-pig", 12)
def pig_table(measurements):
    trained = measurements.together({a: (pig_run, a) for a in ("alphazero", "muzero")}, [FRESH])
    runs = {algorithm: run for algorithm, (run,) in trained.items()}
    scores = measurements.together({a: (pig_score, run["run"]) for a, run in runs.items()}, [FRESH])
    rows = [[f"`{a}`", f"{run['steps']:,}", f"{scores[a][0]:.1%}"] for a, run in runs.items()]
    return Figures(["After 3 minutes on one core", "Steps", "Chance of beating optimal play"], rows)


def twenty_forty_eight(seed, player):
    steps = None
    if ":" not in player and player != "random":
        limits = "--seconds", 300, "--seed", seed
        steps, player = train(player, "openspiel:2048", *limits, out="run").json["steps"], "run"
    games = 4 if player.startswith("mcts") else 40  # Its rollouts take a minute a game.
    found = evaluated("openspiel:2048", player, "--episodes", games, "--seed", FRESH)
    return {"steps": steps, "score": f"{found['return_mean']:,.0f} in {games} games"}


@table("own-games-2048", 11)
def twenty_forty_eight_table(measurements):
    jobs = {
        each: (twenty_forty_eight, each) for each in ("alphazero", "muzero", "mcts:100", "random")
    }
    rows = [
        [f"`{name}`", f"{run['steps']:,}" if run["steps"] else "", run["score"]]
        for name, (run,) in measurements.together(jobs, [FRESH]).items()
    ]
    return Figures(["Player", "Steps in 5 minutes on one core", "Mean score"], rows)


def leduc(seed, rivals):
    """The exact chips a hand that `ismcts:1000` wins from OpenSpiel's bot with each `uct_c`.

    Each searches an information state once, and keeps to that move.
    """
    import pyspiel

    from randori.envs.adapters.openspiel import OpenSpielInfo, OpenSpielState
    from randori.maths.rng import spawn
    from randori.search.ismcts import ismcts

    game = pyspiel.load_game("leduc_poker")
    info, rng_states, moves = OpenSpielInfo(game), spawn(seed, 1), {}
    rule = pyspiel.ISMCTSFinalPolicyType.MAX_VISIT_COUNT
    evaluator = pyspiel.RandomRolloutEvaluator(1, seed)
    players = {"ours": lambda state: ismcts(OpenSpielState(info, state), 1000, rng_states, 0)[0]}
    for uct_c in rivals:
        players[uct_c] = pyspiel.ISMCTSBot(
            seed, evaluator, uct_c, 1000, -1, rule, False, False
        ).step

    def value(state, seat, rival):
        if state.is_terminal():
            return state.returns()[seat]
        if state.is_chance_node():
            return sum(
                p * value(state.child(card), seat, rival) for card, p in state.chance_outcomes()
            )
        name = "ours" if state.current_player() == seat else rival
        if (key := (name, state.information_state_string())) not in moves:
            moves[key] = players[name](state)
        return value(state.child(moves[key]), seat, rival)

    start = game.new_initial_state()
    return [(value(start, 0, rival) + value(start, 1, rival)) / 2 for rival in rivals]


@table("own-games-ismcts", 2)
def ismcts_table(measurements):
    rivals = 2, 5, 10, 20
    (runs,) = measurements.together({"": (leduc, rivals)}, range(FRESH, FRESH + 6)).values()
    rows = [[uct_c, spread(column(runs, index), "+.2f")] for index, uct_c in enumerate(rivals)]
    return Figures(["The bot's `uct_c`", "Chips a hand to `ismcts:1000`"], rows)
