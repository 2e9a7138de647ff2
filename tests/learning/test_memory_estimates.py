"""A run fits in memory, or is refused before it is built."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from randori import Trainer, UsageError
from randori.algorithms.ppo import PPO
from randori.base import cgroups, memory
from randori.envs.env import EnvSpec
from randori.learning.multi_policy import build_learner

DEEP = {"hidden": [4096] * 14}


class ManyActionsEnv(gymnasium.Env):
    def __init__(self, actions=2):
        self.observation_space, self.action_space = Box(0, 1, (3,)), Discrete(actions)

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return np.zeros(3, np.float32), 0.0, True, False, {}


@pytest.fixture
def small_machine(monkeypatch):
    """It has 4 GiB, and fails the test if a network of 4 MB is built."""
    zeros = torch.zeros

    def modest_zeros(*shape, **options):
        assert np.prod(shape) < 10**6
        return zeros(*shape, **options)

    monkeypatch.setattr(memory, "usable_memory", lambda: 4 * 2**30)
    monkeypatch.setattr(torch, "zeros", modest_zeros)


@pytest.mark.usefixtures("small_machine")
@pytest.mark.parametrize(
    ("algorithm", "actions", "config", "advice"),
    [
        *((name, 2, DEEP, "`hidden`") for name in ("ppo", "mappo", "qmix", "muzero", "mbmpo")),
        ("ppo", 10**6, {"minibatch": 256}, "`minibatch`"),
        ("impala", 10**6, {}, "`envs`"),
        ("qmix", 10**6, {}, "`minibatch`"),
        ("bc", 10**6, {"teacher": "random"}, "`rollout`"),
        ("ppo", 2, {"stages": [{"until_steps": 9}, {"batch": 10**8}]}, "Stage 2"),
        ("mappo", 2, {"critic_hidden": DEEP["hidden"]}, "`critic_hidden`"),
        ("mbmpo", 2, {"model_hidden": DEEP["hidden"]}, "`model_hidden`"),
        ("muzero", 20_000, {"simulations": 10_000, "envs": 1}, "simulations"),
        ("muzero", 2, {"replay_megabytes": 8000}, "`replay_megabytes`"),
    ],
)
def test_what_cannot_fit_is_refused_with_its_size(tmp_path, algorithm, actions, config, advice):
    with pytest.raises(UsageError, match=r"about [\d,.]+ GiB of memory.* 4\.0 GiB") as refusal:
        Trainer(
            algorithm, ManyActionsEnv, config, env_args={"actions": actions}, out=tmp_path / "run"
        )
    assert advice in str(refusal.value)


@pytest.mark.parametrize("config", [{}, {"shared_network": True, "hidden": [7, 5]}])
def test_the_estimate_counts_the_weights_that_are_built(config):
    env_spec, settings = EnvSpec.single(Box(0, 1, (3,)), Discrete(11)), PPO.settings.parse(config)
    network = build_learner(PPO, env_spec, settings, 0, torch.device("cpu")).agent.network
    weights = sum(each.numel() for each in network.parameters())
    assert f" {weights:,} weights" in settings.memory_needs(env_spec)[0].what


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("0::/", {"memory.max": "1000\n"}),
        ("0::/pod/job", {"pod/job/memory.max": "max\n", "pod/memory.max": "1000\n"}),
        ("4:memory:/docker/abc\n1:cpu:/", {"memory/memory.limit_in_bytes": "1000\n"}),
    ],
)
def test_a_containers_limit_is_found(tmp_path, listing, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroups.memory_limits(tmp_path) == [1000]
