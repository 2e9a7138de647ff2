"""Models that the real Stable-Baselines3 has trained."""

import base64
import io
import json
import pickle
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import as_json
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import randori

MIXED = Dict({"a": Discrete(3), "b": Box(-9, 9, (2, 2)), "c": MultiDiscrete([2, 3])})
SKEWED = Box(np.float32([0, -3]), np.float32([1, 5]))


class Noise(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(np.sum(action)), False, False, {}


def saved(kind, env, normalised=False, policy="MlpPolicy", **options):
    vector = make_vec_env(env, 1, seed=0)
    vector = VecNormalize(vector) if normalised else vector
    if kind in (sb3.PPO, sb3.A2C):
        options |= {"n_steps": 64}
    else:
        options |= {"buffer_size": 200, "learning_starts": 50, "batch_size": 8}
    model = kind(policy, vector, seed=0, **options).learn(64)
    model.save("model.zip")
    if normalised:
        vector.save("normaliser.pkl")
    return model, vector


def assert_same_actions(model, vector, agent, count=1000):
    space = vector.envs[0].observation_space
    space.seed(1)
    seen = [space.sample() for _ in range(count)]
    if isinstance(space, Box) and space.dtype.kind == "f":
        seen = [each.clip(-9, 9) for each in seen]
    given = list(map(getattr(vector, "normalize_obs", lambda each: each), seen))
    theirs = np.array([model.predict(each, deterministic=True)[0] for each in given])
    assert agent.act_batch(seen, greedy=True)[0] == pytest.approx(theirs, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize(
    ("kind", "env"),
    [
        (sb3.PPO, "CartPole-v1"),
        (sb3.A2C, "Pendulum-v1"),
        (sb3.DQN, "Acrobot-v1"),
        (sb3.SAC, "Pendulum-v1"),
        (sb3.TD3, "Pendulum-v1"),
    ],
)
def test_it_acts_as_the_model_does_and_can_train_on(kind, env, normalised):
    model, vector = saved(kind, env, normalised)
    line = f"import model.zip --env {env} --out run"
    if normalised:
        with pytest.raises(randori.UsageError, match="VecNormalize"):
            randori.import_sb3("model.zip", env)
    found = as_json(line + " --normaliser normaliser.pkl" * normalised)
    assert_same_actions(model, vector, randori.load("run"))
    with randori.Trainer(found["algorithm"], env, init="run") as trainer:
        assert trainer.fit(updates=1)["updates"]


@pytest.mark.parametrize(
    ("kind", "actions"), [(sb3.PPO, SKEWED), (sb3.PPO, MultiDiscrete([2, 4])), (sb3.SAC, SKEWED)]
)
def test_nested_observations_and_other_actions_are_reproduced(kind, actions):
    shape = {"net_arch": {"pi": [16], "vf": [8], "qf": [16]}, "activation_fn": torch.nn.ELU}
    model, vector = saved(
        kind, lambda: Noise(MIXED, actions), policy="MultiInputPolicy", policy_kwargs=shape
    )
    assert_same_actions(model, vector, randori.import_sb3("model.zip", Noise(MIXED, actions)), 200)


@pytest.mark.parametrize("kind", [sb3.A2C, sb3.SAC])
def test_the_keys_of_a_dict_are_joined_in_the_models_own_order(kind):
    unsorted = Dict([("z", Box(-1, 1, (2,))), ("m", Discrete(3)), ("a", Box(-1, 1, (3,)))])
    model, vector = saved(kind, lambda: Noise(unsorted, SKEWED), policy="MultiInputPolicy")
    assert_same_actions(model, vector, randori.import_sb3("model.zip", Noise(unsorted, SKEWED)), 20)


def test_an_mlp_on_an_image_is_refused_by_name():
    env = Noise(Box(0, 255, (8, 8, 3), np.uint8), SKEWED)
    sb3.A2C("MlpPolicy", env).save("model.zip")
    with pytest.raises(randori.UsageError, match="flattens an image"):
        randori.import_sb3("model.zip", env)


def test_a_run_that_holds_the_model_is_not_replaced():
    sb3.A2C("MlpPolicy", "CartPole-v1").save("model.zip")
    randori.import_sb3("model.zip", "CartPole-v1", out="run")
    inside = Path("model.zip").rename("run/model.zip")
    with pytest.raises(randori.UsageError, match="would delete it"):
        randori.import_sb3(inside, "CartPole-v1", out="run", overwrite=True)
    assert inside.exists()


@pytest.mark.slow
def test_a_convolutional_policy_is_reproduced():
    images = Box(0, 255, (44, 52, 3), np.uint8)
    model, vector = saved(sb3.A2C, lambda: Noise(images, SKEWED), policy="CnnPolicy")
    assert_same_actions(model, vector, randori.import_sb3("model.zip", Noise(images, SKEWED)), 20)


def test_values_keep_their_units():
    seen = np.float32([[0.1, 0.2, 0, -1]])
    model, _ = saved(sb3.DQN, "CartPole-v1")
    best = model.q_net(torch.tensor(seen)).max().item()
    assert randori.import_sb3("model.zip", "CartPole-v1").value(seen[0]) == pytest.approx(
        best, abs=1e-5
    )


@pytest.mark.parametrize(
    ("options", "env", "words"),
    [
        ({"use_sde": True}, "Pendulum-v1", "gSDE"),
        ({"policy_kwargs": {"activation_fn": torch.nn.Mish}}, "Pendulum-v1", "Mish"),
        ({}, "MountainCarContinuous-v0", "does not fit"),
        ({}, "CartPole-v1", "does not fit"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(options, env, words):
    saved(sb3.A2C, "Pendulum-v1", **options)
    with pytest.raises(randori.UsageError, match=words):
        randori.import_sb3("model.zip", env, out="run")
    assert not Path("run").exists()


class Toucher:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def test_no_code_in_the_files_is_run():
    saved(sb3.A2C, "CartPole-v1")
    Path("normaliser.pkl").write_bytes(pickle.dumps(Toucher()))
    with pytest.raises(randori.UsageError, match="VecNormalize"):
        randori.import_sb3("model.zip", "CartPole-v1", normaliser="normaliser.pkl")
    torch.save({"weight": Toucher()}, "policy.pth")
    with zipfile.ZipFile("model.zip") as real, zipfile.ZipFile("other.zip", "w") as other:
        other.writestr("data", real.read("data"))
        other.write("policy.pth")
    with pytest.raises(randori.UsageError, match="only weights"):
        randori.import_sb3("other.zip", "CartPole-v1")
    assert not Path("touched").exists()


def gym_space(name, **attributes):
    """A space as version 1 saved it, with a pickle that names the old `gym`."""
    pickled = f"cgym.spaces.{name.lower()}\n{name}\n)R.".encode()
    kind = f"<class 'gym.spaces.{name.lower()}.{name}'>"
    return {":type:": kind, ":serialized:": base64.b64encode(pickled).decode(), **attributes}


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_zip_of_version_1_with_shared_layers_is_reproduced(env):
    is_discrete = env == "CartPole-v1"
    inputs, outputs = (4, 2) if is_discrete else (3, 1)
    torch.manual_seed(0)
    layers = {
        "mlp_extractor.shared_net.0": torch.nn.Linear(inputs, 16),
        "mlp_extractor.policy_net.0": torch.nn.Linear(16, 8),
        "mlp_extractor.value_net.0": torch.nn.Linear(16, 8),
        "action_net": torch.nn.Linear(8, outputs),
        "value_net": torch.nn.Linear(8, 1),
    }
    weights = {} if is_discrete else {"log_std": torch.zeros(1)}
    for name, layer in layers.items():
        weights |= layer.state_dict(prefix=f"{name}.")
    torch.save(weights, content := io.BytesIO(), _use_new_zipfile_serialization=False)
    box = gym_space("Box", dtype="float32", _shape=[1], low="[-2.]", high="[2.]")
    data = {
        "policy_class": {"__module__": "stable_baselines3.common.policies"},
        "policy_kwargs": {"net_arch": [16, {"pi": [8], "vf": [8]}]},
        "observation_space": gym_space("Box", dtype="float32", _shape=[inputs]),
        "action_space": gym_space("Discrete", n=2) if is_discrete else box,
        "_last_original_obs": None,
        "gamma": 0.98,
    }
    with zipfile.ZipFile("old.zip", "w") as archive:
        archive.writestr("data", json.dumps(data))
        archive.writestr("policy.pth", content.getvalue())
        archive.writestr("_stable_baselines3_version", "1.6.2")

    seen = 20 * torch.randn(200, inputs)
    shared, policy, critic, action, value = layers.values()
    with torch.no_grad():
        chosen = action(policy(shared(seen).tanh()).tanh())
        values = value(critic(shared(seen).tanh()).tanh())
    chosen = chosen.argmax(1) if is_discrete else chosen.clip(-2, 2)
    agent = randori.import_sb3("old.zip", env)
    assert agent.act_batch(seen.numpy(), greedy=True)[0] == pytest.approx(chosen.numpy(), abs=1e-5)
    assert agent.value(seen[0].numpy()) == pytest.approx(values[0].item(), abs=1e-5)
