"""The JavaScript search, under Node and ONNX Runtime Web, against the agent's own."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from fake_games import DicedNim

import randori
from randori.agents.learned_model import LearnedModel
from randori.agents.levels import agent_with_options
from randori.agents.options import PlayerOptions
from randori.envs.builtin.board_games import TicTacToe

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("js") / "moves.mjs"
SMALL = {"envs": 32, "eval_opponent": None, "replay_fill": 100, "play_simulations": 30}
LINES = [np.random.default_rng(seed).permutation(9)[: seed % 5].tolist() for seed in range(25)]


def in_node(**options):
    assert (SCRIPT.parent / "node_modules").is_dir(), "Run `make node-modules`."
    job = {"rows": 3, "columns": 3, "line": 3, "falls": False, "options": options, "lines": LINES}
    Path("job.json").write_text(json.dumps(job))
    done = subprocess.run(["node", SCRIPT, Path.cwd(), "job.json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def games():
    for line in LINES:
        game = TicTacToe()
        game.reset()
        for action in line:
            game.step(action, np.zeros(2))
        yield game


@pytest.mark.parametrize(("algorithm", "rule"), [("alphazero", "puct"), ("muzero", "gumbel")])
def test_it_picks_the_agents_moves_at_full_strength_and_below(algorithm, rule, trainer):
    made = trainer("tictactoe", SMALL | {"play_search": rule}, algorithm)
    made.fit(4000)
    about = randori.export(made.agent, "agent.onnx", js=True)
    assert len(about["files"]) == (3 if algorithm == "muzero" else 2)
    types = {node.type.tensor_type.elem_type for node in onnx.load("agent.onnx").graph.value_info}
    assert onnx.TensorProto.DOUBLE not in types

    expected, found = [made.agent.search(game) for game in games()], in_node()
    assert sum(a.action == b["action"] for a, b in zip(expected, found, strict=True)) >= 24
    assert (
        np.median([abs(a.value - b["value"]) for a, b in zip(expected, found, strict=True)]) < 1e-4
    )
    weak = agent_with_options(made.agent, PlayerOptions(strength=0.6))
    pairs = zip(games(), in_node(strength=0.6), strict=True)
    gaps = [np.abs(weak.probabilities(game) - each["probabilities"]).max() for game, each in pairs]
    assert sorted(gaps)[-2] < 1e-3
    with pytest.raises(AssertionError, match="strength is from 0 to 1"):
        in_node(strength=60)


def test_the_exported_dynamics_draw_the_same_outcomes_as_the_agents(trainer):
    made = trainer(DicedNim, SMALL | {"chance_codes": 4}, "muzero")
    made.fit(1500)
    randori.export(made.agent, "agent.onnx")
    model, rows = made.agent.model, np.arange(6)
    seats, actions, draws = rows % 2, rows % 3, (rows + 0.5) / 6
    observations, legal = np.eye(11, dtype="f4")[rows + 4], np.ones((6, 3), bool)
    learned = LearnedModel(model, model.preprocess(observations, None, seats)[0], legal, 2)
    expected = learned.expand(np.zeros(6, np.intp), actions, draws, 1)

    feed = {"observation": observations, "mask": legal, "seat": seats}
    state, values = onnxruntime.InferenceSession("agent.onnx").run(["state", "values"], feed)
    np.testing.assert_allclose(values, learned.roots().values, atol=1e-4)
    feed = {"state": state, "action": actions, "seat": seats, "draw": draws.astype("f4")}
    names = ["rewards", "values", "continues"]
    rewards, values, continues = onnxruntime.InferenceSession("agent.dynamics.onnx").run(
        names, feed
    )
    np.testing.assert_allclose(rewards, expected.rewards, atol=1e-4)
    np.testing.assert_allclose(values * continues[:, None], expected.values, atol=1e-4)


def test_an_agent_that_the_script_cannot_run_is_refused_before_any_file(trainer):
    with pytest.raises(randori.UsageError, match="JavaScript search needs"):
        randori.export(trainer("pendulum").agent, "agent.onnx", js=True)
    assert not Path("agent.onnx").exists()
