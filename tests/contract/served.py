"""A run that learns from a server's clients, with no HTTP in between."""

from pathlib import Path

from randori.agents.multi_policy import policies_of
from randori.agents.player import NamedPlayer
from randori.serving.limits import ServerLimits
from randori.serving.messages import read_entry
from randori.serving.online_training import ServedTrainer
from randori.serving.policy_server import PolicyServer

CONFIG = {"envs": 1, "rollout": 8, "hidden": [4], "lr": 0.03, "tensorboard": False}
SEEN = [0.5, 0, -0.25, 1]


def opened(run, config=None):
    return ServedTrainer.opened("ppo", "cartpole", Path(run), config or {}, {})


def play(trainer, episodes):
    """Episodes of one step, which pays its action."""
    agent = trainer.agent
    groups = [policy.group for policy in policies_of(agent)]
    policy_server = PolicyServer(
        NamedPlayer("served", agent), groups, ServerLimits(), 0, trainer.external_source
    )

    def call(kind, **body):
        return policy_server.answer([read_entry({"call": kind, **body})])[0]

    for number in range(episodes):
        episode = call("start")["episode"]
        action = call("act", episode=episode, observation=[number / 10] * 4)["action"]
        call("end", episode=episode, observation=SEEN, reward=action)


def store(run):
    """Leave a run that has learned from 8 steps, and was stopped with 3 more waiting."""
    with opened(run, CONFIG) as trainer:
        play(trainer, 8)
        trainer.train()
        play(trainer, 3)
        trainer.external_source.shut()
        trainer.train()
    Path(run, "lock").unlink(missing_ok=True)
    return {"settings": trainer.config, "probabilities": trainer.agent.probabilities(SEEN).tolist()}
