import itertools

import numpy as np
import pytest
import torch
from fake_games import Tug, VisitorsInTurn
from fake_team_envs import Favours, Shifts, Treadmill
from fake_user_code import Anything
from gymnasium.spaces import Box, Discrete
from helpers import ROOT, as_json, assert_same_run, run
from hypothesis import given, settings
from hypothesis import strategies as st

import randori
from randori.algorithms.qmix import QMIX, Decisions, build_team, qmix_loss
from randori.algorithms.qmix_mixer import Mixer
from randori.buffers.replay import Episodes
from randori.buffers.team_steps import lambda_returns
from randori.envs.builtin.skirmish import Skirmish
from randori.learning.central_critic import global_state_spec
from randori.maths.sampling import NO_MASKS, epsilon_greedy
from randori.nets.encoders import Convolutions
from randori.registry import environments
from randori.toolkit import Context

BRIEF = {
    "envs": 8,
    "lr": 5e-3,
    "replay_fill": 100,
    "updates_per_step": 0.1,
    "target_updates": 10,
    "schedule_steps": 4000,
}
QUICK, FORGETFUL = BRIEF | {"memory_size": 16}, BRIEF | {"memory": "none"}


def scrambled(team, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for each in team.parameters():
            each.copy_(0.5 * torch.randn(each.shape, generator=generator))
    return team


def played(**changes):
    """Settings, a team and a target one with random weights, and what the first did in `Shifts`."""
    config = QMIX.settings.parse({"hidden": [8], "memory_size": 4, "rollout": 11} | changes)
    with environments.opened(Shifts, 2, {"tell": True}) as env:
        team, target = (scrambled(build_team(env.layout, config, 0), seed) for seed in range(2))
        actor = QMIX.actor(env, config, Context())
        for policy, agent in zip(actor._policies, team.agents, strict=True):
            policy.restore(agent.state() | {"epsilon": 0.5})
        actor.start(0)
        return config, team, target, actor.collect().experience.items


@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**31), slots=st.integers(1, 6), size=st.floats(0.01, 100))
def test_the_mixer_never_falls_as_a_q_value_rises(seed, slots, size):
    rng = np.random.default_rng(seed)
    state_spec = global_state_spec(Skirmish(1).layout, QMIX.settings())
    mixer = scrambled(Mixer(state_spec, slots, 8, [16], normalise=False), seed)
    states = state_spec.form.zeros(64)
    states["state"] = rng.normal(size=states["state"].shape)
    q_values = torch.tensor(size * rng.normal(size=(64, slots)), requires_grad=True)
    values = mixer.mix(q_values, inputs := mixer.inputs(states))
    (grads,) = torch.autograd.grad(values.sum(), q_values)
    assert grads.min() >= 0 < grads.max()
    rises = torch.tensor(size * rng.exponential(size=(64, slots)) * (rng.random((64, slots)) < 0.5))
    assert (mixer.mix(q_values + rises, inputs) >= values).all()


@pytest.mark.parametrize(
    ("trace_lambda", "expected"),
    [(0, [1.2, 2.3, 3, 4.5, 5]), (0.5, [1.215, 2.3, 3, 4.5, 5]), (1, [1.23, 2.3, 3, 4.5, 5])],
)
def test_lambda_returns_match_hand_arithmetic(trace_lambda, expected):
    rows = np.zeros(5, [("terminated", bool)])
    rows["terminated"][4] = True  # The first item is cut, and its third row closes it.
    episodes = Episodes(rows, np.array([3, 2]), np.ones(2))
    rewards, values = np.array([1.0, 2, 99, 4, 5]), np.array([7.0, 2, 3, 7, 5])
    assert lambda_returns(episodes, rewards, values, 0.1, trace_lambda) == pytest.approx(expected)


def test_exploration_shares_epsilon_among_the_legal_actions_of_each_part():
    q_values, edges = np.float32([[9, 1, 2, 0, -5, -4]]), np.array([0, 4, 6])
    probs = np.exp(epsilon_greedy(q_values, np.array([[0, 1, 1, 1, 1, 1]], bool), edges, 0.3))
    assert probs[0, 1:] == pytest.approx([0.1, 0.8, 0.1, 0.15, 0.85], abs=1e-5)
    assert np.exp(epsilon_greedy(q_values, NO_MASKS, edges, 0.0)).round().tolist() == [
        [1, 0, 0, 0, 0, 1]
    ]


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_replay_recomputes_the_hidden_states_of_play_across_pieces_and_episodes(memory):
    _, team, _, episodes = played(sequence=3, memory=memory)
    agent = team.agents[0]
    decisions = Decisions.of(episodes, 0, agent, 0)
    members = episodes.rows["0"][decisions.rows, decisions.slots]
    alone = agent.inputs(members["view"], members["memory"], members["seat"])
    replayed = agent.network(decisions.inputs).policy.detach().numpy()
    assert replayed == pytest.approx(agent.network.infer_policy(alone)[0], abs=1e-5)


@pytest.mark.parametrize("double_q", [True, False])
@pytest.mark.parametrize("mixer", ["qmix", "vdn"])
def test_the_loss_matches_a_plain_reference_on_sequences_cut_mid_episode(mixer, double_q):
    config, team, target, episodes = played(
        sequence=2, memory="none", mixer=mixer, double_q=double_q, trace_lambda=0, gamma=0.9
    )

    def value(of, row, pick):
        q_values = []
        for number in range(2):
            for member in row[str(number)]:
                own = [each.agents[number] for each in (team, target, of)]
                inputs = own[0].inputs(member["view"][None], np.zeros((1, 0)), member["seat"][None])
                found = [each.network.infer_policy(inputs)[0][0] for each in own]
                q_values.append(found[2][pick(member, *found[:2])] * member["acting"])
        if mixer == "vdn":
            return sum(q_values)
        return of.mixer.mix(torch.tensor([q_values]), of.mixer.inputs(row["state"][None])).item()

    def best(member, live, old):
        return np.where(member["mask"], live if double_q else old, -np.inf).argmax()

    episodes.rows["1"]["view"] = episodes.rows["1"]["view"].clip(
        1
    )  # So that the absent can be read.
    errors = [
        value(team, row, lambda member, *_: int(member["samples"][0]))
        - (row["reward"] + 0.9 * value(target, following, best))
        for rows in np.split(episodes.rows, episodes.lengths.cumsum()[:-1])
        for row, following in itertools.pairwise(rows)
    ]
    info = qmix_loss(team, target, episodes, config)[1]
    assert info.td_loss == pytest.approx(np.square(errors).mean() / 2, rel=1e-4)


@pytest.mark.parametrize("mixer", ["qmix", "vdn", "none"])
def test_junk_in_the_places_of_absent_members_changes_no_loss_or_gradient(mixer):
    config, team, target, episodes = played(sequence=4, mixer=mixer)

    def gradient():
        loss, info = qmix_loss(team, target, episodes, config)
        weights = [each for each in team.parameters() if each.numel()]
        return info, torch.cat(
            [each.ravel() for each in torch.autograd.grad(loss, weights)]
        ).tolist()

    clean = gradient()
    for members in (episodes.rows["0"], episodes.rows["1"]):
        for name, junk in {"view": 77, "memory": np.nan, "samples": 99, "fresh": True}.items():
            members[name][~members["acting"]] = junk
    assert gradient() == clean


@pytest.mark.slow
@pytest.mark.parametrize(("mixer", "best"), [("qmix", 8), ("vdn", 7), ("none", 7)])
def test_under_full_exploration_only_qmix_finds_the_eight_of_two_step(mixer, best):
    config = f"--config {ROOT / 'examples/two_step.toml'} --set mixer={mixer}"
    result = as_json(f"train qmix two-step {config} --steps 8000 --out run")
    assert (result["epsilon"], result["return_mean"]) == (1, pytest.approx(4.75, abs=1))
    assert randori.evaluate("two-step", "run", episodes=2, greedy=True).returns == [best] * 2
    agent = randori.load("run")
    assert agent.probabilities([1, 0, 0]).tolist() == [
        best == 7,
        best == 8,
    ]  # It no longer explores.
    _, memory = agent.act([1, 0, 0], seat=1)
    branch = [0, best == 7, best == 8]
    assert agent.value(branch, memory, seat=1) == pytest.approx(best, abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "config"),
    [
        ({"scale": 0.01}, QUICK | {"mixer": "vdn"}),
        ({"scale": 1000}, FORGETFUL | {"mixer": "none"}),
        ({"delay": 2}, QUICK),
        ({"delay": 1}, QUICK | {"policies": "separate", "memory": "lstm", "fused": False}),
    ],
)
def test_members_with_different_spaces_learn_to_pay_each_other(arguments, config, trainer):
    training = trainer(Favours, config, "qmix", env_args=arguments)
    training.fit(4000)
    found = randori.evaluate(Favours, training.run, episodes=20, env_args=arguments)
    assert found.return_mean == pytest.approx(2 * arguments.get("scale", 1))


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["qmix", "none"])
def test_values_bootstrap_through_a_time_limit(mixer, trainer):
    config = FORGETFUL | {"gamma": 0.9, "mixer": mixer}
    training = trainer(Treadmill, config, "qmix")
    assert training.fit(4000)["q_mean"] == pytest.approx(10, abs=0.3)
    assert training.agent.value(0, seat=1) == pytest.approx(10, abs=0.3)


@pytest.mark.slow
def test_it_learns_a_game_in_turns_against_an_opponent(trainer):
    config = FORGETFUL | {"hidden": [64], "schedule_steps": 8000}
    training = trainer("tictactoe", config, "qmix", opponent="random")
    training.fit(8000)
    assert randori.evaluate("tictactoe", training.run, opponent="random").return_mean > 0.5


@pytest.mark.slow
def test_two_teams_learn_side_by_side(trainer):
    training = trainer(Tug, QUICK | {"teams": [[0, 2], [1, 3]]}, "qmix")
    training.fit(2000)
    assert [training.agent.act(0, seat=seat)[0] for seat in range(4)] == [1] * 4


@pytest.mark.slow
def test_continuous_actions_are_refused_by_name(trainer):
    with pytest.raises(randori.UsageError, match=r"`qmix` needs discrete actions, and seat 2 has"):
        trainer(VisitorsInTurn, algorithm="qmix")
    assert "is `qmix` with --set mixer=vdn" in run("train vdn two-step").stderr
    done = run("train qmix pendulum")
    assert (done.exit_code, "Use `mappo`" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"replay_megabytes": 0.1}, "Raise `replay_megabytes`"),
        ({"sequence": 10_000, "envs": 1000}, "Lower .* or `sequence`"),
        ({"minibatch": 65_536}, "Lower `minibatch` or `sequence`"),
        ({"epsilon": [2, 0]}, "`epsilon` cannot be"),
    ],
)
def test_what_cannot_fit_is_refused_at_the_start(config, words, trainer, monkeypatch):
    monkeypatch.setattr("randori.base.memory.usable_memory", lambda: 4 * 2**30)
    with pytest.raises(randori.UsageError, match=words):
        trainer("skirmish", config, "qmix")


@pytest.mark.slow
def test_a_split_run_equals_an_unbroken_one_and_its_replay_stays_bounded(trainer):
    config = QUICK | {"sequence": 12, "replay_games": 40, "global_state": "joined"}
    config |= {"updates_per_step": 0.03}
    whole, part = (trainer("skirmish", config, "qmix", opponent="expert") for _ in range(2))
    assert whole.fit(iterations=8)["replay_games"] == 40
    part.fit(iterations=3)
    part.close()
    with randori.Trainer.resume(part.run) as resumed:
        resumed.fit(iterations=8)
    assert_same_run(whole.run, part.run)


@pytest.mark.slow
def test_a_new_run_can_start_from_its_agent_and_mixer_but_ppo_cannot(trainer):
    first = trainer("two-step", QUICK, "qmix")
    first.fit(500)
    second = trainer("two-step", {}, "qmix", init=first.run, seed=1)
    np.testing.assert_equal(second.agent.auxiliary_state, first.agent.auxiliary_state)
    assert trainer("two-step", QUICK | {"mixer": "vdn"}, "qmix", init=first.run).train()["updates"]
    with pytest.raises(randori.UsageError, match="another kind of network"):
        trainer("two-step", init=first.run)


def test_the_target_network_and_mixer_scale_a_grid_of_codes_as_the_online_ones_do(trainer):
    grid = Box(0, 255, (8, 8, 3), np.uint8)
    grid.sample = lambda: np.arange(192, dtype=np.uint8).reshape(8, 8, 3) % 5
    config = FORGETFUL | {"envs": 2, "rollout": 8, "sequence": 4}
    training = trainer(lambda: Anything(grid, Discrete(2)), config, "qmix")
    training.train()
    learner = training._loop.setup.learner
    online, target = (
        [
            part.image_specs[0].floats(torch.full((1, 8, 8, 3), 2, dtype=torch.uint8)).tolist()
            for part in team.modules()
            if isinstance(part, Convolutions)
        ]
        for team in (learner._team, learner._target)
    )
    assert len(online) == 2
    assert all(np.ravel(each)[0] != pytest.approx(2 / 255) for each in online)
    assert target == online


@pytest.mark.parametrize(("slots", "size"), [(1, 1), (3, 32), (5, 37)])
def test_the_mixing_kernels_give_pytorchs_values_and_gradients(slots, size):
    rng = np.random.default_rng(slots)
    state_spec = global_state_spec(Skirmish(1).layout, QMIX.settings())
    mixer = scrambled(Mixer(state_spec, slots, size, [16], normalise=False), 0)
    states = state_spec.form.zeros(50)
    states["state"] = 0.2 * rng.normal(size=states["state"].shape)
    q_values = torch.tensor(rng.normal(size=(50, slots))).float().requires_grad_()
    found = []
    for fused in (False, True):
        mixer.mlp.allow_fusing = fused
        values = mixer.mix(q_values, mixer.inputs(states))
        grads = torch.autograd.grad(
            values @ torch.linspace(-1, 1, 50), [q_values, mixer.mlp.weights]
        )
        found.append((values, *grads))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
