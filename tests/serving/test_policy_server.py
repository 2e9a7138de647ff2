"""The protocol and what is learned from it, with no HTTP in between."""

import json
import threading
import time
import tracemalloc
from pathlib import Path

import fake_experts
import fake_user_code
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import flat_weights
from hypothesis import given
from hypothesis import strategies as st

import randori
from randori.agents.loading import agent_from
from randori.agents.multi_policy import policies_of
from randori.agents.player import NamedPlayer
from randori.algorithms.impala import IMPALA
from randori.algorithms.ppo import PPO
from randori.envs.env import EnvSpec, SeatGroup
from randori.learning.multi_policy import build_learner
from randori.registry.players import find_player
from randori.serving import episodes
from randori.serving.agent_loader import AgentLoader
from randori.serving.external_source import ExternalEnvSource, SourceClosedError
from randori.serving.limits import ServerLimits
from randori.serving.messages import RequestError, read_entry
from randori.serving.policy_server import PolicyServer

LINE = SeatGroup((0,), Box(-100, 100, (1,)), Discrete(2))


class ServerHarness:
    """A policy server with a learner, whose source gives all that it has."""

    def __init__(self, *groups, algorithm=PPO, limits=None, **settings):
        settings = algorithm.settings.parse({"hidden": [16], "lr": 0.01} | settings)
        layout = EnvSpec(groups or (LINE,))
        self.learner = build_learner(algorithm, layout, settings, 0, torch.device("cpu"))
        agent = agent_from(self.learner.weights())
        self.source, own = (
            ExternalEnvSource(agent, 1, 0),
            [each.group for each in policies_of(agent)],
        )
        self.source.max_steps = (limits or {}).get("queued_steps", 10**6)
        self.policy_server = PolicyServer(
            NamedPlayer("a", agent), own, ServerLimits(**limits or {}), 0, self.source
        )
        self.source.publish = lambda new: setattr(
            self.policy_server, "named_player", NamedPlayer("a", new)
        )

    def many(self, entries):
        text = json.dumps(list(entries), default=lambda each: each.tolist())
        return self.policy_server.answer(list(map(read_entry, json.loads(text))))

    def __call__(self, kind, episode=None, **body):
        (reply,) = self.many([{"call": kind, **body} | ({"episode": episode} if episode else {})])
        return (reply.status, reply.field) if isinstance(reply, RequestError) else reply

    def start(self, **body):
        return self("start", **body)["episode"]

    def taken(self):
        assert self.source.queued
        (fragment,) = self.source.collect(self.learner.weights(), 1)
        return fragment.experience, fragment.report

    def learn(self):
        lesson = self.learner.learn([self.taken()[0]], 0)
        self.source.set_weights(self.learner.weights())
        return lesson.metrics

    def play(self, envs, chooser=None):
        """An episode in each, side by side. Returns the mean return."""
        names = [reply["episode"] for reply in self.many([{"call": "start"}] * len(envs))]
        steps, total = [(env.reset()[0], None, False, False) for env in envs], 0
        while True:
            bodies = [
                {"episode": name, "observation": seen, "reward": reward}
                for name, (seen, reward, *_) in zip(names, steps, strict=True)
            ]
            if steps[0][2] or steps[0][3]:
                self.many({"call": "end", "truncated": steps[0][3], **each} for each in bodies)
                return total / len(envs)
            if chooser is None:
                actions = [r["action"] for r in self.many({"call": "act", **b} for b in bodies)]
            else:
                actions = [chooser(seen) for seen, *_ in steps]
                pairs = zip(actions, bodies, strict=True)
                assert not any(self.many({"call": "log", "action": a, **b} for a, b in pairs))
            steps = [env.step(action)[:4] for env, action in zip(envs, actions, strict=True)]
            total += sum(step[1] for step in steps)


def seeded(kind, count, **arguments):
    envs = [kind(**arguments) for _ in range(count)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    return envs


def test_rewards_add_up_until_the_next_action_and_each_ending_is_kept_apart():
    harness = ServerHarness()
    over, cut, going, apart = (
        harness.start(),
        harness.start(),
        harness.start(),
        harness.start(train=False),
    )
    for name, first in (over, 10), (cut, 20), (going, 30), (apart, 40):
        harness("act", name, observation=[first], reward=0.5)  # It belongs to no action.
        harness("reward", name, reward=1)
        harness("reward", name, reward=2)
        harness("act", name, observation=[first + 1], reward=4)
        harness("reward", name, reward=8)
    harness("end", over, observation=[12], reward=16)
    harness("end", cut, observation=[22], reward=16, truncated=True)
    harness("end", apart, observation=[42], reward=16)
    rollout, report = harness.taken()
    assert rollout.observations.ravel().tolist() == [10, 11, 20, 21, 30]
    assert rollout.rewards.tolist() == [7, 24, 7, 24, 7]
    assert rollout.terminated.tolist() == [0, 1, 0, 0, 0]
    assert rollout.cut.tolist() == [0, 0, 0, 1, 1]
    assert rollout.cut_observations.ravel().tolist() == [22, 31]
    assert (report.steps, report.returns, report.lengths) == (6, [31.5, 31.5], [2, 2])

    harness("end", going, observation=[32], reward=32)
    rollout, report = harness.taken()
    assert (rollout.observations.tolist(), rollout.rewards.tolist()) == ([[31]], [40])
    assert (report.steps, report.returns, harness.source.worker_stats().policy_lag_max) == (
        0,
        [47.5],
        2,
    )


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from("aalrett!"), st.booleans())))
def test_however_calls_interleave_and_repeat_every_decision_and_reward_comes_once(script):
    harness, names, acted, paid, rollouts = ServerHarness(), {}, 0, 0, []
    closing = [(lane, "e", False) for lane in range(3)]
    for step, (lane, letter, twice) in enumerate(script + closing):
        if letter == "!":
            rollouts += [harness.taken()[0]] if harness.source.queued else []
            continue
        if lane not in names:
            names[lane] = harness.start()
            acted += bool(harness("act", names[lane], observation=[0]))
        kind = {"a": "act", "l": "log", "r": "reward"}.get(letter, "end")
        entry = {"call": kind, "episode": names[lane], "step": step, "reward": step}
        entry |= {} if kind == "reward" else {"observation": [step]}
        entry |= {"l": {"action": 1}, "t": {"truncated": True}}.get(letter, {})
        replies = harness.many([entry] * (1 + twice))
        assert replies[0] == replies[-1] != None  # noqa: E711
        acted, paid = acted + (letter in "al"), paid + step
        if kind == "end":
            del names[lane]
    rollouts.append(harness.taken()[0])
    assert sum(map(len, rollouts)) == acted
    assert sum(each.rewards.sum() for each in rollouts) == paid
    assert all((each.terminated ^ each.cut)[-1] for each in rollouts)


def test_a_repeated_step_gives_the_first_reply_even_later_and_an_old_one_is_refused():
    harness = ServerHarness(SeatGroup((0,), LINE.observation_space, Box(-np.inf, np.inf, (1,))))
    name = harness.start()
    first = harness("act", name, observation=[0], step=0)
    assert harness("reward", name, reward=1, step=0) == {}  # Each route has its own numbers.
    assert harness("act", name, observation=[0], step=1.0) != first
    assert harness("act", name, observation=[5], reward=9, step=0) == first
    for step in range(2, 40):
        harness("act", name, observation=[0], step=step)
    assert harness("act", name, observation=[0], step=0) == (409, "step")
    assert harness("end", name, observation=[0], step=7) == {}
    assert harness("end", name, observation=[0], step=7) == {}
    assert harness("end", name, observation=[0], step=8) == (409, "episode")
    assert harness.taken()[1].returns == [1]


def test_a_whole_batch_that_ends_an_episode_can_be_sent_again():
    harness = ServerHarness()
    each = {"episode": harness.start(), "observation": [0], "reward": 1}
    calls = [each | {"call": "log", "action": 0, "step": step} for step in range(100)]
    calls += [each | {"call": "act", "step": 100}, each | {"call": "end", "step": 101}]
    assert harness.many(calls[:100]) == harness.many(calls[:100]) == [{}] * 100
    assert harness.many(calls) == harness.many(calls)
    assert harness.taken()[1].returns == [102]


@pytest.mark.parametrize("algorithm", [PPO, IMPALA])
def test_a_wild_action_or_observation_within_the_limits_does_not_wreck_the_run(algorithm, caplog):
    group = SeatGroup((0,), LINE.observation_space, Box(-np.inf, np.inf, (1,)))
    harness = ServerHarness(group, algorithm=algorithm, initial_std=0.01, lr=1e-4)
    for wild in 0, 1e15, 0:
        name = harness.start()
        for seen in np.linspace(-1, 1, 500):
            harness("act", name, observation=[seen], reward=1)
        assert harness("log", name, observation=[wild], action=[1e6]) == {}
        harness("end", name, observation=[0])
        assert harness.learn()["kl"] < 1
    assert harness.learner.agent.observations.moments.scale == pytest.approx(0.58, abs=0.05)
    assert "Check the simulator" in caplog.text


def test_episodes_keep_their_own_memory_and_share_one_call_to_the_network():
    harness = ServerHarness(memory="lstm", frames=2)
    for weights in harness.learner.agent.network.parameters():
        torch.nn.init.normal_(weights, generator=torch.Generator().manual_seed(0))
    harness.source.set_weights(harness.learner.weights())
    agent, seen = (
        harness.policy_server.named_player.player,
        np.random.default_rng(0).normal(size=(6, 20, 1)),
    )
    names, memories = [harness.start(train=False, greedy=True) for _ in range(20)], [None] * 20
    for step in seen:
        pairs = zip(names, step, strict=True)
        replies = harness.many({"call": "act", "episode": n, "observation": o} for n, o in pairs)
        actions, memories = zip(*map(lambda o, m: agent.act(o, m, greedy=True), step, memories))  # noqa: B905
        assert [reply["action"] for reply in replies] == list(actions)
    assert len(set(actions)) == 2
    assert (
        harness.policy_server.health()["actions"],
        harness.policy_server.health()["batches"],
    ) == (
        120,
        6,
    )


def test_an_idle_episode_expires_as_truncated_and_a_busy_one_does_not(monkeypatch):
    harness = ServerHarness(limits={"idle_seconds": 100})
    idle, empty, busy = harness.start(), harness.start(), harness.start()
    harness("act", idle, observation=[1])
    harness("act", idle, observation=[2], reward=3)
    now = time.monotonic()
    monkeypatch.setattr(episodes.time, "monotonic", lambda: now + 101)
    harness("reward", busy, reward=1)
    harness.policy_server.expire()
    assert [harness("reward", n, reward=1) for n in (idle, empty, busy)] == [
        (410, "episode")
    ] * 2 + [{}]
    rollout, report = harness.taken()
    assert (rollout.cut.tolist(), rollout.cut_observations.tolist()) == ([True], [[2]])
    assert (rollout.rewards.tolist(), report.returns, report.episodes) == ([3], [], 1)


def test_each_limit_refuses_and_then_lifts():
    harness = ServerHarness(limits={"episodes": 2, "episode_steps": 3, "queued_steps": 3})
    long, apart = harness.start(), harness.start(train=False)
    assert harness("start") == (429, "episodes")
    assert all("action" in harness("act", long, observation=[0]) for _ in range(3))
    assert harness("act", long, observation=[0]) == (413, "episode_steps")
    assert harness("end", long, observation=[0], truncated=True) == {}
    later = harness.start()
    assert harness("act", later, observation=[0], step=1) == (429, "queued_steps")
    assert "action" in harness("act", apart, observation=[0])
    assert len(harness.taken()[0]) == 3
    assert "action" in harness("act", later, observation=[0], step=1)


@pytest.mark.slow
def test_memory_is_flat_over_many_episodes_of_which_some_are_abandoned(monkeypatch):
    monkeypatch.setattr(episodes, "KEPT_ENDINGS", 100)
    harness, sizes = ServerHarness(limits={"idle_seconds": 1e-9}, memory="gru"), []
    tracemalloc.start()
    for _ in range(20):
        names = [reply["episode"] for reply in harness.many([{"call": "start"}] * 100)]
        for kind, chosen in ("act", names), ("end", names[10:]):
            harness.many(
                {"call": kind, "episode": n, "observation": [0], "step": 1} for n in chosen
            )
        harness.policy_server.expire()
        assert harness.taken()[1].episodes == 100
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[4] < 30_000  # A leak of 20 bytes for each would be more.


ODD = SeatGroup(
    (0,),
    Dict(
        a=Box(0, 1, (2,)), b=Tuple([Discrete(3, start=-1), MultiDiscrete([2, 5]), MultiBinary(2)])
    ),
    Dict(pick=Discrete(3, start=-1), both=MultiDiscrete([2, 2]), turn=Box(0.3, 0.7, (1,))),
    masked=True,
)
SEEN = {"a": [0, 7.5], "b": [-1.0, [1, 4], [True, 0]]}
MASK = {"pick": [False, True, False], "both": [[1, 0], [0, 1]]}
ACTION = {"pick": 0, "both": [0, 1], "turn": [0.7]}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"observation": SEEN | {"a": [0]}}, "`observation['a']`: list should have at least 2"),
        (
            {"observation": SEEN | {"a": [0, float("nan")]}},
            "`observation['a'][1]`: it must be a fin",
        ),
        ({"observation": SEEN | {"a": [0, 1e39]}}, "`observation['a'][1]`"),
        ({"observation": SEEN | {"a": [0, 10**400]}}, "`observation['a'][1]`"),
        ({"observation": SEEN | {"a": [0, "1"]}}, "`observation['a'][1]`"),
        ({"observation": SEEN | {"a": [[0, 1], [0, 1]]}}, "`observation['a'][0]`"),
        ({"observation": SEEN | {"b": [2, [1, 4], [1, 0]]}}, "`observation['b'][0]`"),
        ({"observation": SEEN | {"b": [0.5, [1, 4], [1, 0]]}}, "`observation['b'][0]`"),
        ({"observation": SEEN | {"b": [0, [2, 4], [1, 0]]}}, "`observation['b'][1][0]`"),
        ({"observation": SEEN | {"c": 1}}, "`observation['c']`"),
        ({"observation": None}, "`observation`"),
        ({"mask": MASK | {"pick": [0, 0, 0]}}, "`mask`: it must leave"),
        ({"mask": MASK | {"pick": [0, 1]}}, "`mask['pick']`"),
        ({"mask": MASK | {"both": [[1], [0, 0, 1]]}}, "`mask['both']`"),
        ({"action": ACTION | {"pick": 1}}, "`action`: the mask"),
        ({"action": ACTION | {"turn": [0.71]}}, "`action['turn'][0]`"),
        ({"reward": float("inf")}, "`reward`"),
        ({"reward": 1e300}, "`reward`"),
        ({"reward": True}, "`reward`"),
        ({"rewards": 1}, "`rewards`"),
        ({"step": -1}, "`step`"),
        ({"episode": "other"}, "`episode`"),
        ({"call": ["act"]}, "`call`"),
    ],
)
def test_a_bad_call_is_named_spoils_no_other_and_never_reaches_training(change, words):
    harness = ServerHarness(ODD)
    good = {"episode": harness.start(), "observation": SEEN, "mask": MASK, "reward": 1}
    logged = good | {"call": "log", "action": ACTION}
    first, refusal, last = harness.many([logged, logged | change, good | {"call": "act"}])
    assert 400 <= refusal.status < 500
    assert str(refusal).startswith(words)
    assert (first, last["action"]["pick"], last["action"]["both"]) == ({}, 0, [0, 1])
    rollout, report = harness.taken()
    assert (rollout.rewards.tolist(), report.steps) == ([1], 2)
    assert rollout.samples[0] == pytest.approx([0, 1, 1, 1])


def test_masks_are_needed_or_refused_as_the_spaces_say():
    masked, free = ServerHarness(ODD), ServerHarness()
    assert masked("act", masked.start(), observation=SEEN) == (422, "mask")
    assert masked("log", masked.start(), observation=SEEN, action=ACTION) == {}
    assert free("act", free.start(), observation=[0], mask=[0, 1]) == (422, "mask")
    apart = free.start(train=False)
    assert {free("act", apart, observation=[0], mask=[0, 1])["action"] for _ in range(20)} == {1}
    assert (free("start", greedy=True), free("start", seat=1)) == ((422, "greedy"), (422, "seat"))
    env = fake_user_code.Recall(where="observation")
    inside = ServerHarness(SeatGroup((0,), env.observation_space, env.action_space, masked=True))
    inside.play(
        seeded(fake_user_code.Recall, 30, where="observation")
    )  # It asserts that each is legal.
    blocked = {"cue": 0, "action_mask": [0, 0, 0]}
    assert inside("act", inside.start(), observation=blocked) == (422, "observation")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [PPO, IMPALA])
def test_an_agent_with_memory_learns_from_callers(algorithm):
    envs = seeded(fake_user_code.Recall, 64, length=3)
    group = SeatGroup((0,), envs[0].observation_space, envs[0].action_space)
    harness = ServerHarness(group, algorithm=algorithm, memory="lstm", memory_size=16)
    for _ in range(25):
        mean = harness.play(envs)
        harness.learn()
    assert mean > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [PPO, IMPALA])
def test_logged_actions_are_imitated_and_their_rewards_never_move_the_policy(algorithm):
    def trained(weight):
        harness = ServerHarness(algorithm=algorithm, imitation_weight=weight, entropy_bonus=0)
        for _ in range(8):
            for number in range(40):
                name, action = harness.start(), int(number % 4 > 0)
                harness("log", name, observation=[number % 3], action=action)
                harness("end", name, observation=[0], reward=100 * (1 - action))
            metrics = harness.learn()
        assert (metrics["policy_loss"], metrics["kl"]) == pytest.approx((0, 0), abs=1e-6)
        return harness.learner.agent, metrics

    assert trained(0)[0].probabilities([1]).tolist() == [0.5, 0.5]
    agent, metrics = trained(1)
    assert agent.probabilities([1])[1] == pytest.approx(0.75, abs=0.07)
    assert metrics["imitation_loss"] == pytest.approx(0.562, abs=0.03)  # The entropy of 3 to 1.
    assert agent.value([1]) == pytest.approx(25, abs=8)


@pytest.mark.slow
def test_a_reward_that_follows_a_logged_action_reaches_the_agents_own_before_it():
    harness = ServerHarness()
    for _ in range(10):
        for _ in range(40):
            action = harness("act", name := harness.start(), observation=[0])["action"]
            harness("log", name, observation=[5], action=0)
            harness("end", name, observation=[0], reward=action)
        harness.learn()
    agent = harness.learner.agent
    assert min(agent.probabilities([0])[1], agent.probabilities([5])[0]) > 0.9


@pytest.mark.slow
def test_logged_nested_and_continuous_actions_are_imitated():
    envs = seeded(fake_user_code.Mixed, 64)
    harness = ServerHarness(
        SeatGroup((0,), envs[0].observation_space, envs[0].action_space), minibatch=32
    )
    for _ in range(12):
        best = harness.play(envs, fake_experts.echo)
        harness.learn()
    assert (
        randori.evaluate(fake_user_code.Mixed, harness.learner.agent, episodes=50).return_mean
        > 0.9 * best
    )


def test_seats_with_different_spaces_each_feed_their_own_policy():
    harness = ServerHarness(LINE, SeatGroup((1,), Discrete(2), Box(300, 500, (1,))))
    before = [flat_weights(each) for each in policies_of(harness.policy_server.named_player.player)]
    for reward in range(4):
        name = harness.start(seat=1)
        assert 300 <= harness("act", name, observation=1)["action"][0] <= 500
        harness("end", name, observation=0, reward=reward)
    assert harness("act", harness.start(seat=1), observation=[0.0]) == (422, "observation")
    harness.learn()
    after = [flat_weights(each) for each in policies_of(harness.policy_server.named_player.player)]
    assert list(map(np.array_equal, before, after)) == [True, False]


def test_what_is_short_of_an_iteration_at_a_stop_is_counted_once_and_learned_later():
    harness, later = ServerHarness(), ServerHarness()
    for seen in range(3):
        harness("act", name := harness.start(), observation=[seen])
        harness("end", name, observation=[0], reward=seen)
    harness.source.shut()
    rollout, report = harness.taken()
    assert (len(rollout), report.steps) == (0, 3)
    with pytest.raises(SourceClosedError):
        harness.taken()
    later.source.restore(harness.source.state())
    rollout, report = later.taken()
    assert (rollout.rewards.tolist(), report.steps) == ([0, 1, 2], 0)


def test_replies_go_on_while_the_learner_is_held_up():
    harness, started, go_on = ServerHarness(), threading.Event(), threading.Event()
    harness.source.publish = lambda agent: (started.set(), go_on.wait())
    name = harness.start()
    (
        thread := threading.Thread(
            target=harness.source.collect, args=(harness.learner.weights(), 1)
        )
    ).start()
    started.wait()
    assert all("action" in harness("act", name, observation=[0]) for _ in range(5))
    go_on.set()
    thread.join()


def loaded(name, spaces=None, **options):
    defaults = {"follow": False, "greedy": False, "simulations": None, "trust_code": False}
    loader, harness = (
        AgentLoader(name, spaces, {}, **defaults | options),
        ServerHarness.__new__(ServerHarness),
    )
    harness.policy_server = PolicyServer(loader.named_player, loader.groups, ServerLimits(), 0)
    return harness


def test_scripts_are_served_with_a_memory_for_each_episode_and_their_errors_stay_apart(caplog):
    Path("mine.py").write_text(
        "class Counts:\n"
        "    seen = 0\n"
        "    def act(self, observation):\n"
        "        self.seen += 1\n"
        "        return self.seen % 2 + int(1 / (float(observation[0]) - 9))"
    )
    harness = loaded("mine.py:Counts", "cartpole")
    one, other = harness.start(), harness.start()
    calls = [(one, 0), (other, 0), (one, 0), (other, 9)]
    replies = harness.many({"call": "act", "episode": n, "observation": [x] * 4} for n, x in calls)
    assert replies[:3] == [{"action": 1}, {"action": 1}, {"action": 0}]
    assert (replies[3].status, "ZeroDivisionError" in caplog.text) == (500, True)
    harness("end", one, observation=[0] * 4)
    assert harness("act", harness.start(), observation=[0] * 4) == {"action": 1}
    harness = loaded("random", "CartPole-v1")
    assert {harness("act", harness.start(), observation=[0] * 4)["action"] for _ in range(30)} == {
        0,
        1,
    }


@pytest.mark.slow
def test_an_agent_that_searches_is_served_and_remembers_the_callers_action(trainer):
    trainer("cartpole", {"frames": 2, "envs": 1}, "muzero", out="a").save()
    harness = loaded("a", simulations=4)
    name = harness.start()
    for action in 0, 1:
        assert harness("log", name, observation=[0] * 4, action=action) == {}
        assert harness.policy_server._episodes.touch(name).memory[0] == action + 1
    assert harness("act", name, observation=[0] * 4, mask=[0, 1]) == {"action": 1}
    assert find_player("a").agent.search_config.simulations != 4


def test_returns_are_not_settled_while_only_the_short_episodes_have_ended():
    harness = ServerHarness()
    names = [harness.start() for _ in range(10)]
    harness.many({"call": "act", "episode": name, "observation": [0]} for name in names)

    def end_and_replace(ended):
        for name in ended:
            harness("end", name, observation=[0])
            harness("act", harness.start(), observation=[0])
        return harness.taken()[1].first_episodes

    assert end_and_replace(names[:9])
    assert not end_and_replace(names[9:])  # Those that took their places are still open.
    harness("act", joined := harness.start(), observation=[0])
    harness("act", joined, observation=[0])
    assert harness.taken()[1].first_episodes
