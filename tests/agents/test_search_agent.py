"""An agent that searches, as users meet it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import as_json, run

import randori
from randori import UsageError
from randori.nets.mlp import MLP

EMPTY, ALL = np.zeros((2, 3, 3), np.int8), np.ones(9, bool)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Agents that have hardly begun to learn."""
    folder = tmp_path_factory.mktemp("agents")
    config = {"envs": 8, "rollout": 32, "replay_fill": 50, "hidden": [16], "eval_opponent": None}
    config |= {"play_simulations": 6, "latent": 4}
    for name in ("muzero", "alphazero"):
        with randori.Trainer(name, "tictactoe", config, out=folder / name) as trainer:
            trainer.fit(iterations=1)
    return folder


@pytest.mark.slow
def test_act_probabilities_and_search_agree_and_keep_to_the_mask(runs):
    agent, mask = randori.load(runs / "muzero"), np.isin(range(9), [2, 7])
    result = agent.search(EMPTY, mask=mask)
    assert (result.visits[[2, 7]].sum(), result.principal_line[0]) == (6, result.action)
    assert {agent.act(EMPTY, mask=mask)[0] for _ in range(10)} == {result.action}
    assert agent.probabilities(EMPTY, mask=mask) == pytest.approx(result.probabilities)
    assert agent.with_simulations(30).search(EMPTY, mask=mask).visits.sum() == 30
    (bare := agent.with_simulations(0)).seed(0)
    assert {bare.act(EMPTY, mask=mask)[0] for _ in range(40)} == {2, 7}
    with pytest.raises(UsageError, match="pass `mask=`"):
        agent.act(EMPTY)
    with pytest.raises(UsageError, match="simulations"):
        agent.with_simulations(-1)


def test_with_no_live_game_alphazero_uses_its_bare_policy_and_says_so_once(runs, caplog):
    agent = randori.load(runs / "alphazero")
    probs = [agent.probabilities(EMPTY, mask=ALL) for _ in range(2)][1]
    assert probs == pytest.approx(agent.with_simulations(0).probabilities(EMPTY, mask=ALL))
    assert caplog.text.count("policy network alone") == 1


@pytest.mark.slow
def test_the_kernels_search_as_plain_pytorch_does(runs):
    agent = randori.load(runs / "muzero").with_simulations(20)
    fused = agent.search(EMPTY, mask=ALL)
    for part in agent.model.network.modules():
        if isinstance(part, MLP):
            part.allow_fusing = False
    plain = agent.search(EMPTY, mask=ALL)
    assert plain.visits.tolist() == fused.visits.tolist()
    torch.testing.assert_close(plain.probabilities, fused.probabilities, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_simulations_set_the_strength_in_every_command(runs):
    agent, strength = runs / "alphazero", {}
    for count in (0, 400):
        more = f"--simulations {count}"
        (pair,) = as_json(f"arena tictactoe {agent} expert --games 20 {more}")["pairs"]
        (found,) = as_json(f"eval tictactoe {agent} --opponent random {more}")["results"]
        strength[count] = pair["losses"], found["return_mean"]
    assert strength[400][0] < 8 < 14 < strength[0][0]
    assert strength[400][1] > 0.7 > 0.4 > strength[0][1]
    typed = "\n".join("012345678" * 3)
    assert "alphazero wins" in run(f"play tictactoe {agent} --simulations 400", typed).stdout


def test_analyse_shows_the_search(runs):
    Path("positions").write_text("0 3 1 4\n0 4 1\n")
    command = f"analyse tictactoe {runs / 'alphazero'} --positions positions --simulations"
    win, block = map(json.loads, run(f"{command} 300 --json").stdout.splitlines())
    assert (win["action"], win["principal_line"], sum(win["visits"])) == (2, [2], 300)
    assert (block["action"], block["depth"] > 2) == (2, True)
    Path("alone").write_text("\n0 4 1\n")
    assert as_json(f"{command} 300".replace("positions --sim", "alone --sim")) == block
    assert 0.8 < win["value"] <= 1  # PUCT's is a mean over all the moves that it tried.
    assert json.loads(run(f"{command} 0 --json").stdout.splitlines()[0])["visits"] is None
    assert run(f"{command} 100001").exit_code == 2


def test_a_residual_network_keeps_the_names_of_its_stored_weights(trainer):
    agent = trainer("tictactoe", {"architecture": "resnet", "channels": 2}, "muzero").agent
    parts = {name.partition(".")[0] for name in agent.state()["weights"]}
    assert parts == {"body", "context", "outlook", "outcome"}
