"""The content of `randori list`: sections of entries, each with a name and a description."""

import inspect
from typing import Any, TypeAlias

from randori.base.text import shown
from randori.distributed.placement import ClusterOptions
from randori.envs.builtin import BUILT_IN
from randori.league.settings import OWN, LeagueSettings
from randori.registry.algorithms import ALGORITHMS, find_algorithm
from randori.registry.players import SCRIPTS, SEARCHES

Sections: TypeAlias = dict[str, list[dict[str, Any]]]


def names() -> Sections:
    """Everything that can be named."""
    sections = {
        "algorithms": {
            **{name: each.description for name, each in ALGORITHMS.items()},
            "FILE.py:NAME": "Your own randori.toolkit.Algorithm.",
        },
        "environments": {
            **{name: _first_line(cls) for name, cls in BUILT_IN.items()},
            "ID, MODULE:ID": "Any environment registered with Gymnasium, such as CartPole-v1.",
            "pettingzoo:ID": "One of PettingZoo's, such as pettingzoo:classic/connect_four-v3.",
            "openspiel:GAME": "One of OpenSpiel's, such as openspiel:leduc_poker.",
            "FILE.py:NAME": "Your own randori.Game or environment, or a function that makes one.",
        },
        "players": {
            "RUN": "The latest checkpoint of a run. A checkpoint's own folder works too.",
            "RUN#best": "The checkpoint of a run with the best mean return.",
            "RUN#MEMBER": "A league's member, such as main-3, or a learning agent, such as main.",
            "RUN#nash": "The Nash mixture of a league's members.",
            "mlflow:ID, wandb:PATH": "A run's latest agent, from a tracker.",
            **{name: _first_line(cls) for name, cls in (SCRIPTS | SEARCHES).items()},
            "FILE.py:NAME": "Your own function that picks an action, or class with act().",
            "greedy:PLAYER": "That player, always taking its best action.",
        },
        "cluster options": {
            f"{name}={shown(field.default)}": field.description or ""
            for name, field in ClusterOptions.model_fields.items()
        },
    }
    return {
        title: [{"name": name, "description": text} for name, text in entries.items()]
        for title, entries in sections.items()
    }


def settings(algorithm: str) -> Sections:
    """An algorithm's settings and their defaults, or those that a `league` adds."""
    cls = LeagueSettings if algorithm == "league" else find_algorithm(algorithm).settings
    entries = [
        {"name": name, "default": default, "description": cls.describe(name)}
        for name, default in cls.parse({}).plain().items()
        if algorithm != "league" or name in OWN
    ]
    return {"settings": entries}


def _first_line(thing: object) -> str:
    return (inspect.getdoc(thing) or "").partition("\n")[0]
