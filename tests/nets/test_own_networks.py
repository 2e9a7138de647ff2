import shutil
import subprocess
import sys
from pathlib import Path

import fake_user_code
import numpy as np
import pytest
import torch
from fake_envs import Aim, Match, Relay
from fake_user_code import Anything, Encoder, Whole
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from helpers import flat_weights
from torch import nn

import randori
from randori import Trainer, UsageError
from randori.agents.loading import agent_from


@pytest.mark.parametrize(
    ("env", "role", "module", "least"),
    [
        (Match, "encoder", Encoder, 0.99),
        (Match, "network", Whole, 0.99),
        (Aim, "network", Whole, -15),
    ],
)
@pytest.mark.slow
def test_it_learns_and_loads_only_with_trust(trainer, env, role, module, least):
    training = trainer(env, {role: module, f"{role}_args": {"width": 11}, "lr": 0.01, "epochs": 4})
    training.fit(iterations=25)
    assert any(each.shape == (11,) for each in training.agent.state()["weights"].values())
    for refused in (
        randori.load,
        lambda run: randori.evaluate(env, run),
        lambda run: trainer(env, init=run),
    ):
        with pytest.raises(
            UsageError, match=rf"fake_user_code\.py:{module.__name__}.*trust_code=True"
        ):
            refused(training.run)
    assert randori.evaluate(env, training.run, greedy=True, trust_code=True).return_mean > least


@pytest.mark.slow
def test_without_trust_the_file_is_never_run_and_with_it_a_moved_one_is_found(trainer):
    Path("first").mkdir()
    Path("first/nets.py").write_text(f"{fake_user_code.FILE.read_text()}\nopen('ran', 'w').close()")
    with trainer(Match, {"encoder": "first/nets.py:Encoder"}) as training:
        training.train()
        wanted = training.agent.probabilities([1]).tolist()
    Path("ran").unlink()
    shutil.move("first/nets.py", "nets.py")
    program = f"""if True:
        import os, randori
        try:
            randori.load("run-0")
        except randori.UsageError:
            assert not os.path.exists("ran")
            assert randori.load("run-0", trust_code=True).probabilities([1]).tolist() == {wanted}
            print("loaded")
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "loaded\n"
    shutil.move("nets.py", "renamed.py")
    with pytest.raises(UsageError, match="no file"):
        Trainer.resume("run-0")
    with Trainer.resume("run-0", {"encoder": "renamed.py:Encoder"}) as training:
        training.train()
    assert randori.load("run-0", trust_code=True).design.encoder.endswith("renamed.py:Encoder")


def test_a_module_that_has_changed_is_named(trainer):
    state = trainer(config={"encoder": Encoder}).agent.state()
    state["design"]["encoder_args"] = {"width": 5}
    with pytest.raises(UsageError, match=r"do not fit .*Encoder"):
        agent_from(state, trust_code=True)


def test_its_weights_follow_the_seed_and_leave_pytorchs_generator_alone(trainer):
    before = torch.random.get_rng_state()
    runs = [trainer(config={"encoder": Encoder}, seed=seed) for seed in (0, 0, 1)]
    for each in runs:
        each.train()
    first, again, other = (flat_weights(each.agent) for each in runs)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(before, torch.random.get_rng_state())
    assert (runs[0].agent.state()["weights"]["encoder.module.frozen"] == 1).all()


def test_it_is_given_float_tensors_nested_as_the_space_is(trainer):
    space = Dict(
        eye=Box(0, 255, (8, 10, 3), np.uint8),
        rest=Tuple([MultiDiscrete([2, 3]), Box(0, 1, (2, 2))]),
    )
    seen = {}

    class Local(nn.Module):
        def __init__(self, observation_space, action_space, shape):
            super().__init__()
            seen.update(spaces=(observation_space, action_space), shape=shape)
            self.layer = nn.LazyLinear(3)

        def forward(self, observation):
            seen["observation"] = observation
            return self.layer(observation["eye"].view(len(observation["eye"]), -1))

    training = trainer(lambda: Anything(space, Discrete(2)), {"encoder": Local})
    training.fit(iterations=1)
    assert seen["spaces"] == (space, Discrete(2))
    assert seen["shape"] == {"eye": (3, 8, 10), "rest": ((5,), (2, 2))}
    agent = randori.load(training.run, trust_code=True)
    agent.act(
        {"eye": np.tile(np.uint8([255, 0, 51]), (8, 10, 1)), "rest": ([1, 0], np.ones((2, 2)))}
    )
    assert seen["observation"]["eye"][0, :, 0, 0].tolist() == pytest.approx([1, 0, 0.2])
    assert seen["observation"]["rest"][0].tolist() == [[0, 1, 1, 0, 0]]
    assert seen["observation"]["rest"][1].shape == (1, 2, 2)


class Seated(Whole):
    def __init__(self, outputs):
        super().__init__((2,), outputs)

    def forward(self, observation, seat):
        return super().forward(seat)


@pytest.mark.slow
@pytest.mark.parametrize("config", [{"encoder": Encoder}, {"network": Seated}])
def test_it_can_tell_seats_apart(trainer, config):
    assert trainer(Relay, config | {"lr": 0.01}).fit(iterations=40)["return_mean"] > 1.8


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"encoder": Encoder, "network": Whole}, "not both"),
        ({"network": Whole, "memory": "lstm"}, "cannot be added"),
        ({"encoder_args": {"width": 3}}, "`encoder` is not"),
        ({"encoder": Encoder, "encoder_args": {"widht": 3}}, "Did you mean 'width'"),
        ({"encoder": Encoder, "encoder_args": {"width": nn.ReLU}}, "plain data"),
        ({"encoder": Whole}, "missing.*'outputs'.*encoder_args"),
        ({"encoder": nn.Linear(4, 4)}, "a class or a function"),
        ({"encoder": "resnet"}, "file.py:name"),
        ({"encoder": lambda: 5}, "must be a torch.nn.Module"),
        ({"encoder": lambda shape: Whole(shape, 2)}, r"must return features.*a tensor \[2, 2\]"),
        ({"network": Encoder}, r"must return \(outputs \[row, 2\], values \[row\]\), not a tensor"),
    ],
)
def test_mistakes_are_named_before_a_run_is_made(trainer, config, message):
    with pytest.raises(UsageError, match=message):
        trainer(config=config)
    assert not Path("run-0").exists()


class Projecting(nn.Module):
    """Keeps a random matrix that is neither a parameter nor a buffer."""

    def __init__(self, source="torch"):
        super().__init__()
        numbers = np.random.default_rng().normal(size=(1, 8))
        self.matrix = torch.randn(1, 8) if source == "torch" else torch.tensor(numbers).float()

    def forward(self, observation):
        return (observation @ self.matrix).sin()


@pytest.mark.slow
def test_copies_agree_in_what_pytorch_drew_and_any_other_disagreement_stops_the_run(trainer):
    config = {"encoder": Projecting, "lr": 0.01, "epochs": 4}
    training = trainer(Match, config, seed=5)
    training.fit(iterations=25)
    assert randori.evaluate(Match, training.run, trust_code=True).return_mean > 0.9
    with pytest.raises(UsageError, match=r"Two copies of .*Projecting"):
        trainer(Match, config | {"encoder_args.source": "numpy"}).fit(iterations=25)


class Masking(Whole):
    def __init__(self, outputs):
        super().__init__((4,), outputs)

    def forward(self, observation):
        logits, values = super().forward(observation["cue"])
        return logits.masked_fill(observation["action_mask"] != 1, -torch.inf), values


def test_a_mask_in_the_observation_reaches_it_unchanged(trainer):
    def make():
        env = fake_user_code.Recall(where="observation")
        env.observation_space["action_mask"] = Box(0, 1, (3,))
        return env

    training = trainer(make, {"network": Masking})
    training.fit(iterations=3)
    assert training.agent.probabilities({"cue": 0, "action_mask": [1, 1, 1]}).min() > 0.1


def test_a_module_without_a_name_is_warned_of_and_can_be_given_one(trainer, caplog):
    with trainer(config={"encoder": lambda shape: Encoder(shape, 4)}) as training:
        training.train()
    assert "no importable name" in caplog.text
    with Trainer.resume("run-0", {"encoder": Encoder, "encoder_args": {"width": 4}}) as training:
        training.train()
    assert randori.load("run-0", trust_code=True).design.encoder.endswith(
        "fake_user_code.py:Encoder"
    )


class Narrow(nn.Module):
    def __init__(self, observation_space, outputs, dtype):
        super().__init__()
        self.layer = nn.Linear(observation_space.shape[0], outputs + 1, dtype=getattr(torch, dtype))

    def forward(self, observations):
        both = self.layer(observations.to(self.layer.weight.dtype))
        return both[:, :-1], both[:, -1:]


def test_float16_weights_train_and_bfloat16_ones_are_refused(trainer):
    training = trainer("cartpole", {"network": Narrow, "network_args": {"dtype": "float16"}})
    assert training.train()["updates"] > 0
    with pytest.raises(UsageError, match="Leave them float32"):
        trainer("cartpole", {"network": Narrow, "network_args": {"dtype": "bfloat16"}})
