"""Leagues: how hard their agents are to exploit, and what a large pool costs.

Name some of rps, kuhn, leduc, connect4, speed and pool to run only those. `rps` draws
docs/rps.svg.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyspiel
from common import SEEDS, flags, python, randori, show, spread
from open_spiel.python import policy
from open_spiel.python.algorithms import exploitability

import randori as library
from randori.api.configs import league_preset_for

QUIET = {"eval_opponent": None, "eval_steps": None}


def mostly_rock():
    return {0: 0.9, 1: 0.05, 2: 0.05}


def exploitability_at_rps(odds):
    game = pyspiel.convert_to_turn_based(pyspiel.load_game("matrix_rps"))
    table = policy.TabularPolicy(game)
    table.action_probability_array[:] = odds
    return exploitability.exploitability(game, table)


def rps():
    found, paths = [], []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            start, league, naive = (f"{folder}/{name}" for name in ("start", "league", "naive"))
            taught = {"teacher": f"{__file__}:mostly_rock", "teacher_weight": 1000} | QUIET
            with library.Trainer("ppo", "rps", taught, seed=seed, out=start) as trainer:
                trainer.fit(30_000)
            arguments = "--init", start, "--seed", seed, "--out", league, "--json"
            result = randori("league", "rps", *arguments).json
            mixture, main = (library.load(league + m).probabilities([0]) for m in ("#nash", ""))

            # The same learner for as many steps, playing only itself.
            preset = league_preset_for("ppo", "rps")
            same = {name: value for name, value in preset.items() if name in trainer.config}
            path = [library.load(start).probabilities([0])]
            with library.Trainer("ppo", "rps", same | QUIET, seed=seed, init=start, out=naive) as t:
                while t.train()["steps"] < result["steps"]:
                    path.append(t.agent.probabilities([0]))
            late = np.mean([exploitability_at_rps(odds) for odds in path[len(path) // 2 :]])
            figures = map(exploitability_at_rps, (path[0], mixture, main))
            found.append([*figures, late])
            paths.append((path, mixture, result))
    names = (
        "The start",
        "The Nash mixture",
        "The main agent",
        "Naive self-play, over its second half",
    )
    rows = [
        [name, spread(each, ".3f")]
        for name, each in zip(names, zip(*found, strict=True), strict=True)
    ]
    result = paths[0][2]
    show([f"rps, {result['steps']:,} steps in {result['seconds']:.0f} s", "Exploitability"], rows)
    (Path(__file__).parents[1] / "docs/rps.svg").write_text(triangle(*paths[0][:2]))


def triangle(path, mixture):
    """Policies as points, with one hand at each corner."""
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


def poker(name, seconds, seeds):
    game, found, totals = pyspiel.load_game(name), [], []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as run:
            arguments = "--seconds", seconds, "--seed", seed, "--out", run, "--json"
            totals.append(randori("league", f"openspiel:{name}", *arguments).json["steps"])
            agent, table = library.load(run), policy.TabularPolicy(game)
            for row, state in zip(table.action_probability_array, table.states, strict=True):
                seen, mask = state.information_state_tensor(), state.legal_actions_mask()
                row[:] = agent.probabilities(seen, mask=mask, seat=state.current_player())
            own = [library.exploit(f"openspiel:{name}", run + m) for m in ("", "#nash")]
            found.append([exploitability.exploitability(game, table), own[1].exploitability])
            assert abs(own[0].exploitability - found[-1][0]) < 1e-4
    main, mixture = (spread(each, ".3f") for each in zip(*found, strict=True))
    row = [name, seconds, f"{statistics.median(totals):,}", main, mixture]
    show(["Exploitability", "Seconds", "Steps", "Main agent", "Nash mixture"], [row])


def connect4(seconds=600, responding=180):
    """Each schedule is sized to end at about the time that its run does."""
    rows = []
    for title, command in {"League": ["league"], "Plain self-play": ["train", "ppo"]}.items():
        with tempfile.TemporaryDirectory() as folder:
            run, response = f"{folder}/run", f"{folder}/response"
            span = league_preset_for("ppo", "connect4")["schedule_steps"]
            settings = flags(QUIET | {"schedule_steps": span})
            limit = "--seconds", seconds, "--out", run, "--json"
            trained = randori(*command, "connect4", *settings, *limit).json
            limit = "--seconds", responding, "--out", response, "--json"
            against = "--opponent", run, *flags(QUIET | {"opening": 0})
            responded = randori("train", "ppo", "connect4", *against, *limit).json
            scores = score(response, run), score(run, "mcts:1000", 400)
            rows.append([title, f"{trained['steps']:,}", f"{responded['steps']:,}", *scores])
            print(rows[-1], file=sys.stderr)
    show(
        ["connect4", "Steps", "The response's steps", "Its score", "Score against `mcts:1000`"],
        rows,
    )


def score(player, opponent, games=1000):
    found = library.evaluate("connect4", player, opponent=opponent, episodes=games, seed=1)
    return f"{(found.wins + found.draws / 2) / games:.1%}"


def grown(run, env, members, **settings):
    """A league that has frozen so many members, after a short turn each."""
    quick = {"turn_steps": 1, "freeze_steps": 1, "rollout": 2} | QUIET | settings
    trainer = library.Trainer("ppo", env, quick, league=True, out=run)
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


def speed():
    """Both learn with connect4's preset. No game of the league's is self-play."""
    found = {"Plain self-play": [], "50 frozen opponents": [], "All 50 in every turn": []}
    with tempfile.TemporaryDirectory() as folder:
        alone = {"lineages": {"main": {"opponents": "last:50"}}, "spare_share": 0}
        grown(f"{folder}/league", "connect4", 50, **alone).close()
        preset = league_preset_for("ppo", "connect4")
        usual = {name: preset[name] for name in ("turn_steps", "rollout")} | {
            "freeze_steps": 10**12
        }
        for seed in SEEDS:
            own, *others = found.values()
            with library.Trainer("ppo", "connect4", QUIET, out=f"{folder}/{seed}") as trainer:
                own.append(rate(trainer))
            for rates, most in zip(others, (8, 50), strict=True):
                config = usual | {"turn_opponents": most}
                with library.Trainer.resume(f"{folder}/league", config) as trainer:
                    rates.append(rate(trainer))
    plain = statistics.median(found["Plain self-play"])
    rows = [
        [n, spread(r, ",.0f"), f"{statistics.median(r) / plain:.2f}x"] for n, r in found.items()
    ]
    show(["connect4", "Steps/s", "Against self-play"], rows)


def pool():
    """One process grows the league, and is measured as it passes each size."""
    sizes, rows = python(__file__, "--grow").json, []
    for key, title in {
        "megabytes": "Resident memory, MB",
        "milliseconds": "A checkpoint, ms",
    }.items():
        small, large = (statistics.median(each[key]) for each in sizes)
        rows.append([title, *(spread(each[key], ".0f") for each in sizes), f"{large / small:.2f}x"])
    show(["connect4", "100 members", "1,000 members", "Ratio"], rows)


def grow():
    measures = []
    with tempfile.TemporaryDirectory() as run, grown(run, "connect4", 1) as trainer:
        for size in (100, 1000):
            times, memory = [], []
            for result in (trainer.train() for _ in itertools.count()):
                if result["members"] > size + 10:
                    break
                if result["members"] >= size - 10:
                    began = time.perf_counter()
                    trainer.save()
                    times.append(1e3 * (time.perf_counter() - began))
                    memory.append(psutil.Process().memory_info().rss / 1e6)
            measures.append({"milliseconds": times, "megabytes": memory})
    print(json.dumps(measures))


PARTS = {
    "rps": rps,
    "kuhn": lambda: poker("kuhn_poker", 60, SEEDS),
    "leduc": lambda: poker("leduc_poker", 600, [0]),
    "connect4": connect4,
    "speed": speed,
    "pool": pool,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        (PARTS | {"--grow": grow})[part]()
