"""Leagues: how hard their agents are to exploit, and what a large pool costs."""

import itertools
import statistics
import time

from harness.common import FIXTURES, flags, resident, timed, train
from harness.jobs import SEEDS, write
from harness.tables import Figures, column, median, medians, spread, spreads, table

QUIET = {"eval_opponent": None, "eval_steps": None}


def exploitability_at_rps(probs):
    import pyspiel
    from open_spiel.python import policy
    from open_spiel.python.algorithms import exploitability

    game = pyspiel.convert_to_turn_based(pyspiel.load_game("matrix_rps"))
    tabular = policy.TabularPolicy(game)
    tabular.action_probability_array[:] = probs
    return exploitability.exploitability(game, tabular)


def probs_of(player):
    import randori

    return randori.load(player).probabilities([0])


def rps_league(seed):
    """Trains "start" to play mostly rock, and then "league" from it."""
    import randori

    taught = {"teacher": f"{FIXTURES}:mostly_rock", "teacher_weight": 1000} | QUIET
    with randori.Trainer("ppo", "rps", taught, seed=seed, out="start") as trainer:
        trainer.fit(30_000)
    cost = train("league", "rps", "--init", "start", "--seed", seed, out="league").cost
    players = {"start": "start", "mixture": "league#nash", "main": "league"}
    return cost | {key: exploitability_at_rps(probs_of(each)) for key, each in players.items()}


def rps_both(seed):
    """The league, and the same learner for as many steps, playing only itself."""
    import randori
    from randori.registry.algorithms import ALGORITHMS
    from randori.registry.configs import league_preset_for

    found, own = rps_league(seed), ALGORITHMS["ppo"].settings.model_fields
    same = {name: value for name, value in league_preset_for("ppo", "rps").items() if name in own}
    path = [probs_of("start")]
    with randori.Trainer("ppo", "rps", same | QUIET, seed=seed, init="start", out="naive") as naive:
        while naive.train()["steps"] < found["steps"]:
            path.append(naive.agent.probabilities([0]))
    late = statistics.mean(map(exploitability_at_rps, path[len(path) // 2 :]))
    return found | {"naive": late, "picture": triangle(path, probs_of("league#nash"))}


@table("leagues-rps", 3)
def rps(measurements):
    runs = measurements.repeat((rps_both,))
    names = {
        "start": "The start",
        "mixture": "The Nash mixture",
        "main": "The main agent",
        "naive": "Naive self-play, over its second half",
    }
    rows = [[name, spread(column(runs, key), ".3f")] for key, name in names.items()]
    write(measurements.options.page.with_name("rps.svg"), runs[0]["picture"])
    title = "rps, {} steps in {} s".format(*medians(runs, steps=",.0f", training=".0f"))
    return Figures([title, "Exploitability"], rows)


def triangle(path, mixture):
    """Policies as points, with one hand at each corner."""
    import numpy as np

    corners = np.array([[210, 30], [30, 342], [390, 342]])
    (start_x, start_y), (x, y) = path[0] @ corners, mixture @ corners

    def points(policies):
        return " ".join(f"{x:.0f},{y:.0f}" for x, y in np.array(policies) @ corners)

    return f"""<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 420 400" width="420" \
font-family="sans-serif" font-size="13" text-anchor="middle">
<rect width="420" height="400" fill="white"/>
<polygon points="{points(np.eye(3))}" fill="none" stroke="#999"/>
<polyline points="{points(path)}" fill="none" stroke="#d9622b" stroke-opacity="0.7"/>
<circle cx="{start_x:.0f}" cy="{start_y:.0f}" r="4" fill="#d9622b"/>
<path d="M202,238h16M210,230v16" stroke="#555"/>
<circle cx="{x:.0f}" cy="{y:.0f}" r="4" fill="#1f62b5"/>
<text x="210" y="20">rock</text><text x="30" y="360">paper</text>
<text x="385" y="360">scissors</text>
<text x="70" y="388" fill="#d9622b">naive self-play</text>
<text x="215" y="388" fill="#1f62b5">the league's Nash mixture</text>
<text x="360" y="388" fill="#555">+ equilibrium</text>
</svg>
"""


def exploitability_at_poker(name, run):
    """OpenSpiel's figure for the main agent, with which Randori's own must agree."""
    import pyspiel
    from open_spiel.python import policy
    from open_spiel.python.algorithms import exploitability

    import randori

    game = pyspiel.load_game(name)
    agent, tabular = randori.load(run), policy.TabularPolicy(game)
    for row, state in zip(tabular.action_probability_array, tabular.states, strict=True):
        seen, mask = state.information_state_tensor(), state.legal_actions_mask()
        row[:] = agent.probabilities(seen, mask=mask, seat=state.current_player())
    found = exploitability.exploitability(game, tabular)
    assert abs(randori.exploit(f"openspiel:{name}", run).exploitability - found) < 1e-4
    return found


def poker_league(seed, name, seconds):
    import randori

    cost = timed(
        "league", f"openspiel:{name}", "--seconds", seconds, "--seed", seed, out="run"
    ).cost
    mixture = randori.exploit(f"openspiel:{name}", "run#nash").exploitability
    return cost | {"main": exploitability_at_poker(name, "run"), "mixture": mixture}


@table("leagues-poker", 15)
def poker(measurements):
    rows = []
    for name, seconds, seeds in ("kuhn_poker", 60, SEEDS), ("leduc_poker", 600, [0]):
        runs = measurements.repeat((poker_league, name, seconds), seeds)
        cells = *medians(runs, steps=",.0f"), *spreads(runs, main=".3f", mixture=".3f")
        rows.append([name, seconds, *cells])
    return Figures(["Exploitability", "Seconds", "Steps", "Main agent", "Nash mixture"], rows)


def responded(seed, algorithm):
    """Ten minutes of training, and three of a response. Each schedule ends with its run."""
    import randori
    from randori.registry.configs import league_preset_for

    def score(player, opponent, games):
        found = randori.evaluate("connect4", player, opponent=opponent, episodes=games, seed=1)
        return (found.wins + found.draws / 2) / games

    span = league_preset_for("ppo", "connect4")["schedule_steps"]
    own = "--seed", seed, *flags(QUIET | {"schedule_steps": span})
    cost = timed(algorithm, "connect4", *own, "--seconds", 600, out="run").cost
    against = "--seed", seed, "--opponent", "run", *flags(QUIET | {"opening": 0})
    response = timed("ppo", "connect4", *against, "--seconds", 180, out="response").json["steps"]
    scores = {"score": score("response", "run", 1000), "search": score("run", "mcts:1000", 400)}
    return cost | {"response": response} | scores


RESPONSES = {"League": (responded, "league"), "Plain self-play": (responded, "ppo")}


@table("leagues-connect4", 27, compares_times=True)
def connect4(measurements):
    rows = [
        [name, *medians(runs, steps=",.0f", response=",.0f", score=".1%", search=".1%")]
        for name, runs in measurements.turns(RESPONSES, [0]).items()
    ]
    header = "Steps", "The response's steps", "Its score", "Score against `mcts:1000`"
    return Figures(["connect4", *header], rows)


def grown(seed, members, **settings):
    """A league in "league" that has frozen so many members, after a short turn each."""
    import randori

    quick = {"turn_steps": 1, "freeze_steps": 1, "rollout": 2} | QUIET | settings
    trainer = randori.Trainer("ppo", "connect4", quick, seed=seed, league=True, out="league")
    while trainer.train()["members"] < members:
        pass
    return trainer


def rate(trainer, seconds=5):
    """Steps a second by the clock, once it has warmed up."""
    trainer.train()
    first, began = trainer.train()["steps"], time.perf_counter()
    while time.perf_counter() < began + seconds:
        last = trainer.train()["steps"]
    return (last - first) / (time.perf_counter() - began)


def rates(seed):
    """Both learn with connect4's preset. No game of the league's is self-play."""
    import randori
    from randori.registry.configs import league_preset_for

    grown(seed, 50, lineages={"main": {"opponents": "last:50"}}, spare_share=0).close()
    preset = league_preset_for("ppo", "connect4")
    usual = {name: preset[name] for name in ("turn_steps", "rollout")} | {"freeze_steps": 10**12}
    with randori.Trainer("ppo", "connect4", QUIET, seed=seed, out="plain") as trainer:
        found = {"Plain self-play": rate(trainer)}
    for name, most in ("50 frozen opponents", 8), ("All 50 in every turn", 50):
        with randori.Trainer.resume("league", usual | {"turn_opponents": most}) as trainer:
            found[name] = rate(trainer)
    return found


@table("leagues-speed", 2, compares_times=True)
def speed(measurements):
    runs = measurements.repeat((rates,))
    plain = median(runs, "Plain self-play")
    rows = [
        [name, spread(column(runs, name), ",.0f"), f"{median(runs, name) / plain:.2f}x"]
        for name in runs[0]
    ]
    return Figures(["connect4", "Steps/s", "Against self-play"], rows)


def growing(seed, sizes):
    """One process grows the league, and is measured as it passes each size."""
    found = [[] for _ in sizes]
    with grown(seed, 1) as trainer:
        for size, measures in zip(sizes, found, strict=True):
            for result in (trainer.train() for _ in itertools.count()):
                if result["members"] > size + 10:
                    break
                if result["members"] >= size - 10:
                    began = time.perf_counter()
                    trainer.save()
                    spent = 1e3 * (time.perf_counter() - began)
                    measures.append({"Resident memory, MB": resident(), "A checkpoint, ms": spent})
    return found


@table("leagues-pool", 3)
def pool(measurements):
    small, large = measurements.measure((growing, [100, 1000]))
    rows = [
        [
            key,
            *(spread(column(each, key), ".0f") for each in (small, large)),
            f"{median(large, key) / median(small, key):.2f}x",
        ]
        for key in small[0]
    ]
    return Figures(["connect4", "100 members", "1,000 members", "Ratio"], rows)
